#include <algorithm>
#include <climits>

#include <gdrpc/butil/iobuf_stream.h>
#include <gdrpc/butil/segment_cursor.h>

namespace gdrpc {

bool IOBufInputStream::Next(const void** data, int* size) {
  rest_.pop_front(lent_);
  dropped_ += std::exchange(lent_, 0);
  if (rest_.empty() || rest_.part(0).location.on_device()) return false;
  const Segment segment = SegmentCursor(rest_).Next(INT_MAX);
  *data = segment.data;
  *size = lent_ = static_cast<int>(segment.size);
  return true;
}

bool IOBufInputStream::Skip(int count) {
  const void* data = nullptr;
  for (int size = 0; count > 0; count -= size) {
    if (!Next(&data, &size)) return false;
  }
  BackUp(-count);
  return true;
}

bool IOBufOutputStream::Next(void** data, int* size) {
  const auto wanted = std::clamp<size_t>(ByteCount(), 512, 65536);
  const std::span<std::byte> room = IOBufAccess::ExtendSome(*buffer_, wanted);
  *data = room.data();
  *size = static_cast<int>(room.size());
  return true;
}

}  // namespace gdrpc
