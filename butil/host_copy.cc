#include <algorithm>
#include <cstdint>
#include <cstring>

#include <gdrpc/butil/host_copy.h>
#include <gdrpc/butil/segment_cursor.h>
#include <gdrpc/butil/units.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace gdrpc {
namespace {

constexpr size_t kLine = 64;
// The processor's own prefetching stops at each page, and cannot know where a list's next one is.
constexpr size_t kPrefetchDistance = 2 * kKiB;
// A destination this large would not stay in the cache, which memcpy cannot tell from a slice or a
// page. The user's own memory, unlike a pool's recycled blocks, is seldom in it to begin with.
constexpr size_t kUncachedSize = 8 * kMiB;
constexpr size_t kUncachedOutsideSize = kMiB;

// Writes a whole line without first reading it into the cache.
#ifdef __SSE2__
void StreamLine(std::byte* to, const std::byte* from) {
#pragma GCC unroll 4
  for (size_t i = 0; i < kLine / sizeof(__m128i); ++i) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i,
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i));
  }
}
void FinishStreaming() { _mm_sfence(); }
#else
void StreamLine(std::byte* to, const std::byte* from) { std::memcpy(to, from, kLine); }
void FinishStreaming() {}
#endif

// `next` is where reading goes on afterwards.
void Stream(std::byte* to, const std::byte* from, size_t size, const std::byte* next) {
  const size_t head = std::min(size, -reinterpret_cast<uintptr_t>(to) % kLine);
  const size_t distance = std::min(size, kPrefetchDistance);
  if (head != 0) std::memcpy(to, from, head);
  size_t at = head;
  for (; at + kLine <= size; at += kLine) {
    const size_t ahead = at + distance;
    __builtin_prefetch(ahead < size ? from + ahead : next + (ahead - size), 0, 2);
    StreamLine(to + at, from + at);
  }
  if (at != size) std::memcpy(to + at, from + at, size - at);
}

bool IsUncached(const Block& block) {
  return block.capacity >= (block.outside ? kUncachedOutsideSize : kUncachedSize);
}

}  // namespace

void CopyOnHost(const IOBuf& destination, const IOBuf& source, size_t size) {
  SegmentCursor to(destination);
  SegmentCursor from(source);
  bool streamed = false;
  while (size != 0) {
    const Segment target = to.Next(std::min(size, from.PeekSize()));
    const std::byte* origin = from.Next(target.size).data;
    size -= target.size;
    if (target.size < kKiB || !IsUncached(to.block())) {
      std::memcpy(target.data, origin, target.size);
      continue;
    }
    Stream(target.data, origin, target.size, from.done() ? origin : from.Next(0).data);
    streamed = true;
  }
  if (streamed) FinishStreaming();
}

}  // namespace gdrpc
