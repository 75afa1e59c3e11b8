#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include <gdrpc/butil/region.h>
#include <gdrpc/butil/status.h>
#include <gdrpc/rdma/handle.h>

namespace gdrpc::rdma {

class Nic;

// The outcome of registering one region with one NIC. It never changes, so any thread may read it.
// No memory is ever registered for remote access.
class RegionKeys final : public Region::Note {
 public:
  enum class Method { kNone, kHost, kDmaBuf, kPeerMemory };

  // One memory region (MR) of the NIC. Any `lkey` is valid, 0 included.
  struct Key {
    const std::byte* begin;
    const std::byte* end;
    uint32_t lkey;
  };

  // Registers the region, and blocks. Nic::Register does so only once.
  RegionKeys(std::shared_ptr<const Nic> nic, const Region& region);

  // Why the region is not registered, and what to do about it.
  const Status& status() const { return status_; }
  Method method() const { return method_; }
  // "none", "host", "dma-buf" or "peermem".
  std::string_view method_name() const;
  size_t mr_count() const { return keys_.size(); }

  // The MR that holds `address`. Null outside the region, and if registration failed.
  const Key* Find(const std::byte* address) const {
    auto key = keys_.begin();
    if (keys_.size() > 1) {
      key = std::partition_point(key, keys_.end(), [&](const Key& k) { return k.end <= address; });
    }
    return key != keys_.end() && key->begin <= address && address < key->end ? &*key : nullptr;
  }

 private:
  Status RegisterHost(const Region& region);
  Status RegisterDevice(const Region& region);
  Status RegisterDmaBuf(const Region& region);
  Status RegisterPeerMemory(const Region& region);
  template <typename Call>
  int Add(std::span<std::byte> piece, bool writable, Call call);
  void Undo();

  const std::shared_ptr<const Nic> nic_;
  std::vector<Key> keys_;  // In address order.
  std::vector<Handle<ibv_mr>> mrs_;
  Method method_ = Method::kNone;
  Status status_;
};

}  // namespace gdrpc::rdma
