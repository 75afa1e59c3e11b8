#include <algorithm>

#include <gdrpc/butil/host_copy.h>
#include <gdrpc/butil/iobuf_copy.h>
#include <gdrpc/butil/units.h>
#include <gdrpc/rpc/transport/shm/copier.h>

namespace gdrpc::shm {
namespace {

// It holds up the loop, and so the grants that the peer waits for, by some 6 us.
constexpr size_t kSlice = 64 * kKiB;
// After a chunk of this size its call goes on at once, so that the peer has work meanwhile.
constexpr size_t kWorthReporting = 8 * kKiB;
// Chunks that are ready together share a submission until it has this many bytes.
constexpr size_t kSubmissionSize = 4 * kMiB;

// Why the GPU that copies cannot reach both sides itself. Device memory of the peer appears on the
// destination's GPU wherever that can reach it.
Fallback Detour(const IOBuf& room, const IOBuf& source) {
  const Block& to = *IOBufAccess::Refs(room).front().block;
  for (const BlockRef& ref : IOBufAccess::Refs(source)) {
    const Block& from = *ref.block;
    if (to.location.kind == MemoryKind::kHost || from.location.kind == MemoryKind::kHost) {
      return Fallback::kPageable;
    }
    if (to.location.on_device() && from.location.on_device() && to.space != from.space) {
      return Fallback::kNoPeerAccess;
    }
  }
  return Fallback::kNone;
}

}  // namespace

void Copier::Post(const IOBuf& room) { receives_.Push({room.size(), room}); }

Withdrawal Copier::Withdraw(size_t index) {
  Receive& receive = receives_[index];
  if (receive.state == Receive::State::kOnGpu) return Withdrawal::kCopying;
  receive.room.clear();
  return Withdrawal::kReleased;
}

Status Copier::OnNotice(Bytes body, const Imports& imports) {
  if (named_ == receives_.size()) return Breach("the peer sent a chunk that was not granted");
  if (body.size() < sizeof(uint32_t)) return Breach("the peer sent a chunk with no tag");
  Receive& receive = receives_[named_];
  const Block* target = receive.room.empty() ? nullptr : IOBufAccess::Refs(receive.room)[0].block;
  GDRPC_ASSIGN_OR_RETURN(receive.source,
                         ReadSourceList(body.subspan(sizeof(uint32_t)), imports,
                                        target != nullptr ? target->space : nullptr, receive.size));
  receive.result = {Load32(body.data()), receive.source.bytes.size()};
  // The lane above refuses a wrong length when it is reported.
  if (receive.result.length != receive.size) receive.room.clear();
  ++named_;
  return {};
}

// For the next receive to be started.
bool Copier::SkipIfWithdrawn() {
  if (!receives_[started_].room.empty() && !Claim(half_, first_ + started_).withdrawn()) {
    return false;
  }
  Finish(started_++, false);
  return true;
}

bool Copier::NeedsGpu(const Receive& receive) const {
  return receive.room.has_device_memory() || receive.source.bytes.has_device_memory();
}

void Copier::Work() {
  for (size_t budget = kSlice; has_work() && budget != 0;) {
    if (SkipIfWithdrawn()) continue;
    Receive& receive = receives_[started_];
    if (NeedsGpu(receive)) {
      StartOnGpu();
      continue;
    }
    const size_t size = std::min(budget, receive.room.size());
    CopyOnHost(receive.room, receive.source.bytes, size);
    receive.room.pop_front(size);
    receive.source.bytes.pop_front(size);
    budget -= size;
    if (!receive.room.empty()) continue;
    Finish(started_++, true);
    if (receive.size >= kWorthReporting) break;
  }
}

void Copier::StartOnGpu() {
  const size_t first = started_;
  IOBuf destination;
  IOBuf source;
  do {
    Receive& receive = receives_[started_++];
    receive.state = Receive::State::kOnGpu;
    receive.result.outcome.detour = Detour(receive.room, receive.source.bytes);
    destination.append(std::move(receive.room));
    source.append(std::move(receive.source.bytes));
  } while (has_work() && !receives_[started_].room.empty() && NeedsGpu(receives_[started_]) &&
           source.size() + receives_[started_].size <= kSubmissionSize);
  ++gpu_copies_;
  CopyAsync(std::move(destination), std::move(source),
            lifeline_.Bind(environment_,
                           [this, number = first_ + first, count = started_ - first](
                               const Status& status) { OnGpuDone(number, count, status); }));
}

void Copier::OnGpuDone(uint64_t first, size_t count, const Status& status) {
  --gpu_copies_;
  for (size_t index = first - first_; count != 0; --count, ++index) {
    receives_[index].result.outcome.status = status;
    Finish(index, true);
  }
  on_gpu_done_();
}

void Copier::Finish(size_t index, bool copied) {
  Receive& receive = receives_[index];
  Claim claim(half_, first_ + index);
  if (copied ? !claim.Take() : claim.withdrawn())
    receive.result = {receive.result.tag | kTagAborted};
  receive.state = Receive::State::kOver;
  receive.room.clear();
  receive.source = {};
}

std::optional<Copier::Copied> Copier::TakeFinished() {
  if (started_ == 0 || receives_.front().state != Receive::State::kOver) return std::nullopt;
  ++first_;
  --named_;
  --started_;
  return receives_.Pop().result;
}

void Copier::Close() {
  for (size_t i = 0; i < receives_.size(); ++i) {
    if (Withdraw(i) == Withdrawal::kReleased) receives_[i].source = {};
  }
  named_ = started_;
}

}  // namespace gdrpc::shm
