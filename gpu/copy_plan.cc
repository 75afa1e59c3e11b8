#include <algorithm>
#include <cstring>

#include <gdrpc/gpu/copy_plan.h>
#include <gdrpc/gpu/gpu.h>

namespace gdrpc {
namespace {

using Reach = DeviceBackend::Reach;

// A plain copy costs about 7 us of the host's time, which a run of this weight hides. It needs no
// multiprocessor, so it does not compete with the caller's kernels.
constexpr size_t kPlainCopyWeight = 32 * kMiB;
// Copies between devices are all plain, so they must be few or large.
constexpr size_t kFewPeerCopies = 16;
constexpr size_t kLargePeerCopy = 256 * kKiB;

DeviceBackend* OwnerOf(const Block& block) {
  auto* gpu = dynamic_cast<Gpu*>(block.space);
  return gpu != nullptr ? &gpu->backend() : nullptr;
}

struct Survey {
  Survey(DeviceBackend& device, const IOBuf& buffer) {
    for (const BlockRef& ref : IOBufAccess::Refs(buffer)) {
      const Block& block = *ref.block;
      contiguous_on_device &= block.location.on_device() && block.pages == nullptr;
      if (!block.location.on_device()) continue;
      const DeviceBackend* owner = OwnerOf(block);
      reach = std::max(reach, owner != nullptr ? device.ReachOf(*owner) : Reach::kNone);
    }
  }

  Reach reach = Reach::kDirect;  // The worst.
  bool contiguous_on_device = true;
};

// A plain copy may not cross from one allocation into the next, so two segments merge only if
// they have the same key and it is not null.
const void* MergeKey(const Segment& segment, const Block& block) {
  if (segment.region != nullptr) return segment.region;
  return block.pages == nullptr ? &block : nullptr;
}

void AddPieces(CopyBatch& batch, CopyBatch::Run run) {
  auto to = reinterpret_cast<uint64_t>(run.to);
  auto from = reinterpret_cast<uint64_t>(run.from);
  batch.piece_bytes += run.size;
  for (; run.size > kMaxPieceSize; run.size -= kMaxPieceSize) {
    batch.table[batch.pieces++] = {to, from, kMaxPieceSize};
    to += kMaxPieceSize;
    from += kMaxPieceSize;
  }
  batch.table[batch.pieces++] = {to, from, run.size};
}

}  // namespace

bool CopyPlan::CanServe(DeviceBackend& device, const IOBuf& destination, const IOBuf& source) {
  const Survey to(device, destination);
  const Survey from(device, source);
  const Reach worst = std::max(to.reach, from.reach);
  if (worst != Reach::kPeerCopy) return worst == Reach::kDirect;
  return to.reach != from.reach && to.contiguous_on_device && from.contiguous_on_device &&
         destination.part_count() + source.part_count() <=
             kFewPeerCopies + source.size() / kLargePeerCopy;
}

void CopyPlan::Enter(Side& side, const Block& block) {
  if (side.block == &block) return;
  side = {&block, Access::kPageable, nullptr};
  if (block.location.on_device()) {
    side.owner = OwnerOf(block);
    side.access = device_.ReachOf(*side.owner) == Reach::kDirect ? Access::kDevice : Access::kPeer;
  } else if (block.location.kind == MemoryKind::kPinned) {
    const auto reached = [&](const auto& one) { return device_.ReachesPinned(one.base); };
    if (block.pages == nullptr ? device_.ReachesPinned(block.data)
                               : std::all_of(block.pages->allocations.begin(),
                                             block.pages->allocations.end(), reached)) {
      side.access = Access::kPinned;
    }
  }
}

void CopyPlan::Next(CopyBatch& batch) {
  batch.pieces = batch.piece_bytes = batch.bounced_bytes = 0;
  batch.paged.reset();
  batch.crosses_bus = false;
  batch.plain.clear();
  batch.unbounce.clear();
  weight_left_ = CopyBatch::kMaxWeight;
  segments_left_ = CopyBatch::kMaxSegments;
  host_bytes_left_ = CopyBatch::kBounceSize;

  while (!done() && weight_left_ >= CopyBatch::kBusWeight && segments_left_ != 0 &&
         host_bytes_left_ != 0 && batch.plain.size() < kFewPeerCopies) {
    to_.PeekSize();
    from_.PeekSize();
    Enter(to_side_, to_.block());
    Enter(from_side_, from_.block());
    const Access worse = std::max(to_side_.access, from_side_.access);
    const Access better = std::min(to_side_.access, from_side_.access);
    batch.crosses_bus |= better != worse;
    if (worse == Access::kPeer) {
      AddPeerCopy(batch);
    } else if (worse == Access::kPageable || better == Access::kPinned) {
      AddOnHost(batch);
    } else if (AddPages(batch)) {
      return;
    } else {
      AddDirect(batch);
    }
  }
}

void CopyPlan::Emit(CopyBatch& batch, CopyBatch::Run run, size_t weight) {
  const bool alone = batch.pieces == 0 && batch.plain.empty() && (done() || host_bytes_left_ == 0);
  if (alone || run.size * weight >= kPlainCopyWeight) {
    batch.plain.push_back({run, nullptr, nullptr});
  } else {
    AddPieces(batch, run);
  }
}

size_t CopyPlan::DirectWeight() const {
  return to_side_.access == from_side_.access ? 1 : CopyBatch::kBusWeight;
}

// Puts both rests, and the cursors, at the first of the bytes that are left.
void CopyPlan::Seek() {
  if (from_rest_.empty()) {
    to_rest_ = destination_;
    from_rest_ = source_;
  }
  to_rest_.pop_front(to_rest_.size() - left_);
  from_rest_.pop_front(from_rest_.size() - left_);
  to_ = SegmentCursor(to_rest_);
  from_ = SegmentCursor(from_rest_);
}

// Ends the batch with a stretch that the GPU expands, if the next bytes suit that.
bool CopyPlan::AddPages(CopyBatch& batch) {
  if (to_side_.block->pages == nullptr && from_side_.block->pages == nullptr) return false;
  Seek();
  const std::optional<PagedCopy> copy =
      DescribePages(IOBufAccess::Refs(to_rest_).front(), IOBufAccess::Refs(from_rest_).front(),
                    weight_left_ / DirectWeight(), pages_per_batch_, *batch.page_tables);
  if (!copy) return false;
  if (copy->to.pages != nullptr || copy->from.pages != nullptr) {
    batch.paged = copy;
  } else {
    batch.plain.push_back({{reinterpret_cast<std::byte*>(copy->to.base),
                            reinterpret_cast<std::byte*>(copy->from.base), copy->size}});
  }
  pages_per_batch_ = std::min(4 * pages_per_batch_, PageTables::kPages);
  left_ -= copy->size;
  Seek();
  return true;
}

// Takes all the segments of the current two blocks that fit. The loop works on locals, which stores
// to the table cannot alias.
void CopyPlan::AddDirect(CopyBatch& batch) {
  const size_t weight = DirectWeight();
  const Block& to_block = *to_side_.block;
  const Block& from_block = *from_side_.block;
  const size_t room = weight_left_ / weight;
  size_t bytes_left = room;
  size_t segments_left = segments_left_;
  SegmentCursor to = to_;
  SegmentCursor from = from_;
  CopyBatch::Run run{};
  const void* to_key = nullptr;
  const void* from_key = nullptr;

  while (!from.done() && bytes_left != 0 && segments_left != 0) {
    const size_t size = std::min(std::min(to.PeekSize(), from.PeekSize()), bytes_left);
    if (&to.block() != &to_block || &from.block() != &from_block) break;
    const Segment target = to.Next(size);
    const Segment origin = from.Next(size);
    bytes_left -= size;
    --segments_left;
    if (target.data == run.to + run.size && origin.data == run.from + run.size &&
        to_key != nullptr && to_key == MergeKey(target, to_block) && from_key != nullptr &&
        from_key == MergeKey(origin, from_block)) {
      run.size += size;
      continue;
    }
    if (run.size > kMaxPieceSize) {
      Emit(batch, run, weight);
    } else if (run.size != 0) {
      AddPieces(batch, run);
    }
    run = {target.data, origin.data, size};
    to_key = MergeKey(target, to_block);
    from_key = MergeKey(origin, from_block);
  }
  to_ = to;
  from_ = from;
  left_ -= room - bytes_left;
  weight_left_ -= (room - bytes_left) * weight;
  segments_left_ = segments_left;
  Emit(batch, run, weight);
}

void CopyPlan::AddPeerCopy(CopyBatch& batch) {
  const size_t size =
      std::min({to_.PeekSize(), from_.PeekSize(), weight_left_ / CopyBatch::kBusWeight});
  batch.plain.push_back(
      {{to_.Next(size).data, from_.Next(size).data, size}, to_side_.owner, from_side_.owner});
  left_ -= size;
  weight_left_ -= size * CopyBatch::kBusWeight;
}

// One segment that the CPU copies: into or out of the bounce buffer, or from host to host.
void CopyPlan::AddOnHost(CopyBatch& batch) {
  const size_t size = std::min(
      {to_.PeekSize(), from_.PeekSize(), host_bytes_left_, weight_left_ / CopyBatch::kBusWeight});
  std::byte* to = to_.Next(size).data;
  const std::byte* from = from_.Next(size).data;
  std::byte* bounce = batch.bounce + batch.bounced_bytes;
  left_ -= size;
  host_bytes_left_ -= size;
  weight_left_ -= size * CopyBatch::kBusWeight;
  --segments_left_;

  if (to_side_.access == Access::kDevice) {
    std::memcpy(bounce, from, size);
    from = bounce;
  } else if (from_side_.access == Access::kDevice) {
    batch.unbounce.push_back({to, bounce, size});
    to = bounce;
  } else {
    std::memcpy(to, from, size);
    return;
  }
  batch.bounced_bytes += size;
  Emit(batch, {to, from, size}, CopyBatch::kBusWeight);
}

}  // namespace gdrpc
