#include "stream_ordered.h"

namespace gdrpc {

Status WithStreamOrderedAllocator(Gpu&, size_t,
                                  const std::function<Status(const AllocateAndFree&)>&) {
  return {};
}

}  // namespace gdrpc
