#pragma once

// Two byte streams through one ring, as records. A record starts on a cache line with a word that
// holds its number, so the reader waits on the very line that brings the bytes. Each end keeps its
// own position, and checks every word that it loads from the ring.

#include <algorithm>
#include <atomic>
#include <cstring>
#include <span>

#include <gdrpc/butil/segment_cursor.h>
#include <gdrpc/rpc/transport/shm/segment.h>

namespace gdrpc::shm {

enum class Stream : uint8_t { kMessages, kBulk };

inline constexpr size_t kLineSize = 64;
inline constexpr size_t kRecordHeaderSize = 8;
inline constexpr size_t kMaxRecordSize = kRingSize / 4;

// Number (32 bits), stream (8) and length (24), from the top.
inline std::atomic_ref<uint64_t> RecordHeader(Half& half, uint64_t position) {
  return std::atomic_ref(*reinterpret_cast<uint64_t*>(half.ring + position % kRingSize));
}
constexpr size_t RecordSize(size_t length) {
  return (kRecordHeaderSize + length + kLineSize - 1) & ~(kLineSize - 1);
}

class RingWriter {
 public:
  explicit RingWriter(Half& half) : half_(half) {}

  // The reader has claimed a position that it cannot have.
  bool broken() const { return broken_; }

  // Moves the front of `bytes`, which is not empty, into one record. False if there is no room.
  bool Write(Stream stream, IOBuf& bytes) {
    const size_t wanted =
        std::min({RecordSize(bytes.size()), kMaxRecordSize, kRingSize - position_ % kRingSize});
    if (room() < wanted) ReadConsumed();
    if (room() == 0) return false;
    const size_t length = std::min(bytes.size(), std::min(wanted, room()) - kRecordHeaderSize);

    std::byte* to = half_.ring + position_ % kRingSize + kRecordHeaderSize;
    SegmentCursor cursor(bytes);
    for (size_t left = length; left != 0;) {
      const gdrpc::Segment segment = cursor.Next(left);
      std::memcpy(to, segment.data, segment.size);
      to += segment.size;
      left -= segment.size;
    }
    const std::atomic_ref<uint64_t> header = RecordHeader(half_, position_);
    const uint64_t word = uint64_t{number_++} << 32 | uint64_t{static_cast<uint8_t>(stream)} << 24;
    position_ += RecordSize(length);
    // Bytes from the last lap must not pass for the next record.
    const std::atomic_ref<uint64_t> next = RecordHeader(half_, position_);
    if (const uint64_t stale = next.load(std::memory_order_relaxed); stale >> 32 == number_) {
      next.store(~stale, std::memory_order_relaxed);
    }
    header.store(word | length, std::memory_order_release);
    bytes.pop_front(length);
    return true;
  }

 private:
  size_t room() const { return kRingSize - (position_ - consumed_); }

  void ReadConsumed() {
    const uint64_t consumed = half_.consumed.load(std::memory_order_acquire);
    broken_ |= consumed < consumed_ || consumed > position_ || consumed % kLineSize != 0;
    if (!broken_) consumed_ = consumed;
  }

  Half& half_;
  uint64_t position_ = 0;
  uint64_t consumed_ = 0;
  uint32_t number_ = 1;
  bool broken_ = false;
};

class RingReader {
 public:
  explicit RingReader(Half& half) : half_(half) {}

  // The writer has made a record that cannot be.
  bool broken() const { return broken_; }

  // Whether there is a record with bytes left.
  bool Ready() {
    if (!unread_.empty()) return true;
    const uint64_t word = RecordHeader(half_, position_).load(std::memory_order_acquire);
    if (word >> 32 != number_) return false;
    const size_t length = word & 0xffffff;
    const size_t offset = position_ % kRingSize;
    stream_ = static_cast<Stream>(word >> 24 & 0xff);
    record_size_ = RecordSize(length);
    broken_ = length == 0 || stream_ > Stream::kBulk ||
              record_size_ > std::min(kMaxRecordSize, kRingSize - offset);
    if (!broken_) unread_ = {half_.ring + offset + kRecordHeaderSize, length};
    return !broken_;
  }
  Stream stream() const { return stream_; }

  // Copies what is left of the record to where the peer cannot change it. `buffer` has room for
  // kMaxRecordSize.
  std::span<const std::byte> CopyTo(std::byte* buffer) const {
    std::memcpy(buffer, unread_.data(), unread_.size());
    return {buffer, unread_.size()};
  }

  // All but the record's last `left` bytes have been used. Returns whether the writer has been told
  // of new room.
  bool Consume(size_t left) {
    unread_ = unread_.last(left);
    if (left != 0) return false;
    position_ += record_size_;
    ++number_;
    if (position_ - reported_ < kRingSize / 4) return false;
    half_.consumed.store(reported_ = position_, std::memory_order_release);
    return true;
  }

 private:
  Half& half_;
  uint64_t position_ = 0;
  uint64_t reported_ = 0;
  uint32_t number_ = 1;
  Stream stream_ = Stream::kMessages;
  size_t record_size_ = 0;
  std::span<const std::byte> unread_;
  bool broken_ = false;
};

}  // namespace gdrpc::shm
