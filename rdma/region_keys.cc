#include <unistd.h>

#include <cerrno>

#include <gdrpc/butil/error.h>
#include <gdrpc/butil/memory_space.h>
#include <gdrpc/butil/units.h>
#include <gdrpc/rdma/explain.h>
#include <gdrpc/rdma/nic.h>
#include <gdrpc/rdma/region_keys.h>
#include <gdrpc/rdma/verbs.h>

namespace gdrpc::rdma {
namespace {

using Range = std::span<std::byte>;

size_t PageSize() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }
uint64_t Address(Range range) { return reinterpret_cast<uintptr_t>(range.data()); }

Range WholePages(Range range) {
  const size_t page = PageSize();
  const size_t before = Address(range) % page;
  return {range.data() - before, (before + range.size() + page - 1) / page * page};
}

// Cuts `range` at page boundaries, so that the pages of each piece fit one MR.
std::vector<Range> FitToMrs(Range range, size_t max_mr_size) {
  const size_t page = PageSize();
  const size_t most = std::max(page, max_mr_size / page * page);
  std::vector<Range> pieces;
  while (!range.empty()) {
    pieces.push_back(range.first(std::min<size_t>(range.size(), most - Address(range) % page)));
    range = range.subspan(pieces.back().size());
  }
  return pieces;
}

}  // namespace

RegionKeys::RegionKeys(std::shared_ptr<const Nic> nic, const Region& region)
    : nic_(std::move(nic)) {
  const Status outcome =
      region.location().on_device() ? RegisterDevice(region) : RegisterHost(region);
  if (outcome.ok()) return;
  Undo();
  status_ = Error(Code::kNotRegistered, "cannot register {} of {} memory on {}: {}",
                  FormatSize(region.range().size()), region.location().ToString(), nic_->name(),
                  outcome.message());
}

std::string_view RegionKeys::method_name() const {
  constexpr std::string_view kNames[] = {"none", "host", "dma-buf", "peermem"};
  return kNames[static_cast<int>(method_)];
}

// Makes one MR for `piece` by `call(access)`. Returns 0 or the error number.
template <typename Call>
int RegionKeys::Add(Range piece, bool writable, Call call) {
  const int access = writable ? IBV_ACCESS_LOCAL_WRITE : 0;
  // Relaxed ordering can double the bandwidth across PCIe, and completions still follow the data.
  ibv_mr* mr = call(access | IBV_ACCESS_RELAXED_ORDERING);
  if (mr == nullptr && (errno == EINVAL || errno == EOPNOTSUPP)) mr = call(access);
  if (mr == nullptr) return errno != 0 ? errno : EIO;
  mrs_.push_back(Handle<ibv_mr>(mr, {nic_->verbs().dereg_mr}));
  keys_.push_back({piece.data(), piece.data() + piece.size(), mr->lkey});
  return 0;
}

void RegionKeys::Undo() {
  keys_.clear();
  mrs_.clear();
  method_ = Method::kNone;
}

Status RegionKeys::RegisterHost(const Region& region) {
  method_ = Method::kHost;
  for (const Range piece : FitToMrs(region.range(), nic_->limits().mr_size)) {
    const int error = Add(piece, region.writable(), [&](int access) {
      return nic_->verbs().reg_mr_iova2(nic_->pd(), piece.data(), piece.size(), Address(piece),
                                        access);
    });
    if (error == EFAULT) {
      return {Code::kNotRegistered,
              "the kernel cannot pin it; it may be unmapped, read-only or a mapped file"};
    }
    if (error != 0) return {Code::kNotRegistered, ExplainPinning(error)};
  }
  return {};
}

Status RegionKeys::RegisterDevice(const Region& region) {
  const Status dma_buf = RegisterDmaBuf(region);
  if (dma_buf.ok()) return {};
  Undo();
  const Status peer_memory = RegisterPeerMemory(region);
  if (peer_memory.ok()) return {};
  return Error(Code::kNotRegistered, "neither by dma-buf ({}) nor by nvidia-peermem ({})",
               dma_buf.message(), peer_memory.message());
}

Status RegionKeys::RegisterDmaBuf(const Region& region) {
  method_ = Method::kDmaBuf;
  const Verbs& verbs = nic_->verbs();
  if (verbs.reg_dmabuf_mr == nullptr) return {Code::kUnsupported, "it needs rdma-core 34 or later"};
  for (const Range piece : FitToMrs(region.range(), nic_->limits().mr_size)) {
    const Range pages = WholePages(piece);
    // The MR holds its own reference to the buffer, so the descriptor is closed at once.
    GDRPC_ASSIGN_OR_RETURN(const UniqueFd buffer, region.space()->ExportDmaBuf(pages));
    const int error = Add(piece, region.writable(), [&](int access) {
      return verbs.reg_dmabuf_mr(nic_->pd(), 0, pages.size(), Address(pages), buffer.get(), access);
    });
    if (error != 0) return {Code::kNotRegistered, ExplainDmaBuf(error)};
  }
  return {};
}

Status RegionKeys::RegisterPeerMemory(const Region& region) {
  method_ = Method::kPeerMemory;
  MemorySpace& space = *region.space();
  GDRPC_ASSIGN_OR_RETURN(const std::vector<Range> mappings, space.SplitAtMappings(region.range()));
  for (const Range mapping : mappings) {
    for (const Range piece : FitToMrs(mapping, nic_->limits().mr_size)) {
      GDRPC_ASSIGN_OR_RETURN(std::byte* const pinnable, space.PinnableAddress(piece.data()));
      const int error = Add(piece, region.writable(), [&](int access) {
        return nic_->verbs().reg_mr_iova2(nic_->pd(), pinnable, piece.size(), Address(piece),
                                          access);
      });
      if (error == 0) continue;
      // Where the addresses differ, what the kernel pins is the host memory behind an emulation.
      const bool host_limit = pinnable != piece.data() && error != EFAULT;
      return {Code::kNotRegistered, host_limit ? ExplainPinning(error) : ExplainPeerMemory(error)};
    }
  }
  return {};
}

}  // namespace gdrpc::rdma
