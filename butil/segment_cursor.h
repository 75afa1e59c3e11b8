#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <gdrpc/butil/block.h>

namespace gdrpc {

// A contiguous run of bytes. `data` may be a device address.
struct Segment {
  std::byte* data;
  size_t size;
  Region* region;
};

// Walks an IOBuf's bytes as contiguous segments, expanding page lists, with no allocation. The
// IOBuf must stay unchanged meanwhile.
class SegmentCursor {
 public:
  explicit SegmentCursor(const IOBuf& buffer)
      : next_ref_(IOBufAccess::Refs(buffer).data()), left_(buffer.size()) {}

  bool done() const { return left_ == 0; }

  // The next segment, cut at `limit` bytes. The cursor must not be done.
  Segment Next(size_t limit = SIZE_MAX) {
    if (rest_.size == 0) Advance();
    const Segment segment{rest_.data, std::min(limit, rest_.size), rest_.region};
    rest_.data += segment.size;
    rest_.size -= segment.size;
    left_ -= segment.size;
    return segment;
  }

  // The size that Next would give with no limit. The cursor must not be done.
  size_t PeekSize() {
    if (rest_.size == 0) Advance();
    return rest_.size;
  }

  // The block of the segment last returned or peeked at.
  const Block& block() const { return *block_; }

 private:
  void Advance() {
    if (left_in_ref_ == 0) {
      EnterRef(*next_ref_++);
      return;
    }
    const PageLayout& layout = *block_->pages;
    if (++piece_ == layout.pieces_per_page) {
      piece_ = 0;
      if (++page_ == layout.page_offsets.size()) {
        page_ = 0;
        ++allocation_;
      }
    }
    EnterPiece(layout, 0);
  }

  void EnterRef(const BlockRef& ref) {
    block_ = ref.block;
    if (block_->pages == nullptr) {
      rest_ = {block_->data + ref.offset, ref.size, block_->region};
      return;
    }
    const PageLayout& layout = *block_->pages;
    const size_t pieces = ref.offset / layout.piece_size;
    const size_t pages = pieces / layout.pieces_per_page;
    piece_ = pieces % layout.pieces_per_page;
    page_ = pages % layout.page_offsets.size();
    allocation_ = pages / layout.page_offsets.size();
    left_in_ref_ = ref.size;
    EnterPiece(layout, ref.offset % layout.piece_size);
  }

  void EnterPiece(const PageLayout& layout, size_t skip) {
    const PageLayout::Allocation& allocation = layout.allocations[allocation_];
    rest_ = {allocation.base + layout.page_offsets[page_] + piece_ * layout.piece_stride + skip,
             std::min(layout.piece_size - skip, left_in_ref_), allocation.region};
    left_in_ref_ -= rest_.size;
  }

  const BlockRef* next_ref_;
  size_t left_;
  const Block* block_ = nullptr;
  Segment rest_{};
  size_t left_in_ref_ = 0;  // Of a page list, beyond rest_.
  size_t allocation_ = 0;
  size_t page_ = 0;
  size_t piece_ = 0;
};

}  // namespace gdrpc
