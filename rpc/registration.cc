#include <algorithm>

#include <gdrpc/butil/block.h>
#include <gdrpc/butil/error.h>
#include <gdrpc/rpc/core/memory_registry.h>
#include <gdrpc/rpc/registration.h>
#include <gdrpc/rpc/transport/shm/exports.h>

namespace gdrpc {
namespace {

// A page list, and the registration that it is over.
struct OwnedLayout {
  PageLayout layout;
  std::shared_ptr<const void> registration;
};

Status Dropped() { return {Code::kNotRegistered, "the registration is empty or has been dropped"}; }

Status CheckAllocation(size_t index, size_t count) {
  if (index < count) return {};
  return Error(Code::kInvalidArgument, "there is no allocation {} in a registration of {}", index,
               count);
}

Status ApplyShape(const PageShape& shape, PageLayout& layout) {
  const size_t room = shape.offset < shape.page_size ? shape.page_size - shape.offset : 0;
  const size_t size = shape.piece_size != 0 ? shape.piece_size : room;
  const size_t stride = shape.piece_stride != 0 ? shape.piece_stride : size;
  if (size == 0 || size > room || shape.pieces == 0 || (shape.pieces > 1 && stride < size) ||
      shape.pieces - 1 > (room - size) / stride) {
    return Error(
        Code::kInvalidArgument,
        "{} pieces of {} bytes, {} apart from offset {}, overlap or do not fit a page of {}",
        shape.pieces, size, stride, shape.offset, shape.page_size);
  }
  const bool adjoining = stride == size;
  layout.piece_size = adjoining ? size * shape.pieces : size;
  layout.pieces_per_page = adjoining ? 1 : shape.pieces;
  layout.piece_stride = stride;
  return {};
}

// `first` is the index of the first allocation, for messages.
Status LayOut(std::span<const UserMemory> allocations, size_t first, const PageShape& shape,
              std::span<const uint32_t> ids, PageLayout& layout) {
  GDRPC_RETURN_IF_ERROR(ApplyShape(shape, layout));
  const auto highest = std::max_element(ids.begin(), ids.end());
  layout.allocations.reserve(allocations.size());
  for (const UserMemory& allocation : allocations) {
    const size_t index = first + layout.allocations.size();
    if (allocation.location != allocations.front().location) {
      return Error(Code::kInvalidArgument,
                   "one page list cannot span {} and, in allocation {}, {}: append two lists",
                   allocations.front().location.ToString(), index, allocation.location.ToString());
    }
    const size_t pages = allocation.size / shape.page_size;
    if (highest != ids.end() && *highest >= pages) {
      return Error(Code::kInvalidArgument,
                   "page id {}, entry {} of the list, is out of range: allocation {} has {} pages "
                   "of {} bytes",
                   *highest, highest - ids.begin(), index, pages, shape.page_size);
    }
    layout.allocations.push_back({allocation.data, allocation.region});
  }
  layout.page_offsets.resize(ids.size());
  std::transform(ids.begin(), ids.end(), layout.page_offsets.begin(),
                 [&](uint32_t id) { return id * shape.page_size + shape.offset; });
  return {};
}

}  // namespace

Registration& Registration::operator=(Registration&& other) noexcept {
  if (this != &other) {
    Reset();
    state_ = std::move(other.state_);
  }
  return *this;
}

void Registration::Reset() {
  const std::shared_ptr<State> state = std::move(state_);
  if (state == nullptr) return;
  state->dropped.store(true, std::memory_order_release);
  if (const auto registry = state->registry.lock()) registry->Remove(*state);
  if (!state->on_device.empty()) shm::Exports::Recall(state->on_device);
}

size_t Registration::allocation_count() const {
  return state_ == nullptr ? 0 : state_->allocations.size();
}

Result<IOBuf> Registration::Slice(size_t allocation, size_t offset, size_t size,
                                  std::function<void()> on_release) const {
  Status status = state_ == nullptr ? Dropped() : CheckAllocation(allocation, allocation_count());
  if (!status.ok()) return Released(std::move(status), on_release);
  UserMemory memory = state_->allocations[allocation];
  if (offset > memory.size || size > memory.size - offset) {
    return Released(Error(Code::kInvalidArgument,
                          "{} bytes at offset {} lie outside allocation {}, which has {} bytes",
                          size, offset, allocation, memory.size),
                    on_release);
  }
  memory.data += offset;
  memory.size = size;
  return memory.Refer(state_, &state_->dropped, std::move(on_release));
}

Result<IOBuf> Registration::Pages(const PageShape& shape, std::span<const uint32_t> page_ids,
                                  std::function<void()> on_release) const {
  return MakePages(0, allocation_count(), shape, page_ids, std::move(on_release));
}

Result<IOBuf> Registration::PagesOf(size_t allocation, const PageShape& shape,
                                    std::span<const uint32_t> page_ids,
                                    std::function<void()> on_release) const {
  return MakePages(allocation, 1, shape, page_ids, std::move(on_release));
}

Result<IOBuf> Registration::MakePages(size_t first, size_t count, const PageShape& shape,
                                      std::span<const uint32_t> page_ids,
                                      std::function<void()> on_release) const {
  Status status = state_ == nullptr ? Dropped() : CheckAllocation(first, allocation_count());
  if (!status.ok()) return Released(std::move(status), on_release);
  const std::span<const UserMemory> allocations =
      std::span(state_->allocations).subspan(first, count);
  const auto owned = std::make_shared<OwnedLayout>(OwnedLayout{{}, state_});
  status = LayOut(allocations, first, shape, page_ids, owned->layout);
  if (!status.ok()) return Released(std::move(status), on_release);

  const bool writable = std::all_of(allocations.begin(), allocations.end(),
                                    [](const UserMemory& one) { return one.writable; });
  const UserMemory whole{nullptr,
                         owned->layout.size(),
                         writable,
                         allocations.front().location,
                         allocations.front().space,
                         nullptr};
  IOBuf list = whole.Refer(owned, &state_->dropped, std::move(on_release));
  if (!list.empty()) IOBufAccess::Refs(list).front().block->pages = &owned->layout;
  return list;
}

}  // namespace gdrpc
