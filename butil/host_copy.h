#pragma once

#include <cstddef>

#include <gdrpc/butil/iobuf.h>

namespace gdrpc {

// Copies the first `size` bytes, which both buffers have and the CPU can reach. Internal.
void CopyOnHost(const IOBuf& destination, const IOBuf& source, size_t size);

}  // namespace gdrpc
