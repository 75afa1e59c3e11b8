#include <cstring>

#include <gdrpc/butil/host_copy.h>
#include <gdrpc/butil/segment_cursor.h>

namespace gdrpc {

void CopyOnHost(const IOBuf& destination, const IOBuf& source, size_t size) {
  SegmentCursor to(destination);
  SegmentCursor from(source);
  while (size != 0) {
    const Segment target = to.Next(std::min(size, from.PeekSize()));
    std::memcpy(target.data, from.Next(target.size).data, target.size);
    size -= target.size;
  }
}

}  // namespace gdrpc
