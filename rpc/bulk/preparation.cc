#include <gdrpc/butil/block.h>
#include <gdrpc/butil/error.h>
#include <gdrpc/rpc/bulk/preparation.h>
#include <gdrpc/rpc/transport/transport.h>

namespace gdrpc {
namespace {

// Keeps a block's regions alive without delaying its release callback.
std::shared_ptr<const void> KeepRegions(const BlockRef& ref) {
  if (ref.block->outside) return static_cast<const OutsideBlock*>(ref.block)->keep_alive;
  ref.block->AddReference();
  return std::make_shared<IOBuf>(IOBufAccess::Wrap(ref.block, ref.offset, ref.size));
}

}  // namespace

std::optional<Status> Preparation::Poll(const IOBuf& buffer,
                                        const std::shared_ptr<Registrar>& registrar) {
  if (!std::exchange(started_, true)) {
    if (registrar != nullptr) Register(buffer, registrar);
    if (fence_ != nullptr && !fence_->outcome()) {
      fence_->Notify(lifeline_.Bind(environment_, [this] { wake_.Request(*environment_.loop); }));
    }
  }
  if (registering_) return std::nullopt;
  return fence_ != nullptr ? fence_->outcome() : Status();
}

void Preparation::Register(const IOBuf& buffer, const std::shared_ptr<Registrar>& registrar) {
  std::vector<std::shared_ptr<Region>> unknown;
  for (const BlockRef& ref : IOBufAccess::Refs(buffer)) {
    const auto consider = [&](Region* region) {
      if (region == nullptr || registrar->Knows(*region)) return;
      if (!unknown.empty() && unknown.back().get() == region) return;
      unknown.emplace_back(KeepRegions(ref), region);
    };
    consider(ref.block->region);
    if (ref.block->pages == nullptr) continue;
    for (const PageLayout::Allocation& allocation : ref.block->pages->allocations) {
      consider(allocation.region);
    }
  }
  if (unknown.empty()) return;

  registering_ = true;
  lifeline_.RunChore(
      environment_,
      [registrar, regions = std::move(unknown)]() mutable {
        for (const std::shared_ptr<Region>& region : regions) (void)registrar->Register(*region);
        regions.clear();
        return Status();
      },
      [this](const Status& /*status*/) {
        registering_ = false;
        wake_.Request(*environment_.loop);
      });
}

Status CheckStillRegistered(const IOBuf& buffer) {
  size_t offset = 0;
  for (const BlockRef& ref : IOBufAccess::Refs(buffer)) {
    const std::atomic<bool>* withdrawn =
        ref.block->outside ? static_cast<const OutsideBlock*>(ref.block)->withdrawn : nullptr;
    if (withdrawn != nullptr && withdrawn->load(std::memory_order_acquire)) {
      return Error(Code::kNotRegistered,
                   "bytes {} to {} of the attachment come from a registration that has been "
                   "dropped: keep it until the call has started",
                   offset, offset + ref.size);
    }
    offset += ref.size;
  }
  return {};
}

}  // namespace gdrpc
