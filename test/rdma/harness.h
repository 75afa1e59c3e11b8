#pragma once

// Memory, listeners and fixtures for the RDMA layer's tests.

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include <gdrpc/butil/event_loop.h>
#include <gdrpc/butil/units.h>
#include <gdrpc/gpu/emulated_device.h>
#include <gdrpc/gpu/gpu_set.h>
#include <gdrpc/rdma/endpoint.h>
#include <gdrpc/rdma/nic_set.h>
#include <gdrpc/test/support/expect.h>
#include <gdrpc/test/support/sim_nic/sim_device.h>

namespace gdrpc::rdma {

using test::Must;

std::string RandomBytes(size_t size, unsigned seed);

// A region of host or emulated device memory, which starts `skew` bytes into its allocation.
class Memory {
 public:
  explicit Memory(size_t size, size_t skew = 0, bool writable = true);
  Memory(const std::shared_ptr<Gpu>& gpu, DeviceMemory memory, size_t skew = 0);

  Region& region() { return *region_; }
  std::byte* data() const { return region_->range().data(); }
  size_t size() const { return region_->range().size(); }
  IOBuf Slice(size_t offset, size_t size);
  IOBuf All() { return Slice(0, size()); }

  void Set(const std::string& bytes);
  // What the GPU would see, after a flush.
  std::string Get();

 private:
  void* Backing() const;

  std::unique_ptr<Region> region_;
};

// One end of a link, which checks the bytes that it receives. For its loop only.
struct Peer final : Endpoint::Listener {
  // Sends `count` more messages of 1 to `longest` bytes, flushing after every `batch`.
  void Send(size_t count, size_t longest, size_t batch = 1);

  void OnBytes(std::span<const std::byte> bytes) override;
  void OnWritable() override;
  void OnChunksSent(size_t count) override;
  void OnChunkReceived(uint32_t tag, size_t length) override;
  void OnFailed(Status status) override;
  void OnDrained() override { ++drained; }

  bool HasAllOf(const Peer& sender) const {
    return sender.messages_left == 0 && sender.unsent.empty() && received == sender.produced;
  }

  std::unique_ptr<Endpoint> endpoint;
  std::function<void()> on_event;  // Runs after each message or chunk that arrives.
  size_t messages_left = 0;
  size_t longest_message = 0;
  size_t messages_per_flush = 1;
  std::minstd_rand random;
  IOBuf unsent;
  size_t produced = 0;
  size_t received = 0;
  size_t chunks_sent = 0;
  std::vector<std::pair<uint32_t, size_t>> chunks;  // Tags and lengths.
  Status failure;
  int drained = 0;
};

// Two peers, on the simulated fabric or on real verbs. A test on the fabric fails if it leaves a
// violation or a verbs object behind.
class RdmaTest : public testing::Test {
 protected:
  RdmaTest();
  void TearDown() override;

  void Simulate(std::vector<sim::Nic> nics = {sim::Nic()}, sim::FabricOptions settings = {});
  std::vector<Route> Routes() { return Must(Must(NicSet::Open(options_))->Routes(nullptr)); }

  // Puts `a_` on the first route and `b_` on the last.
  void Create();
  void Connect();
  void Start(Peer& peer);
  void Link();

  // Memory that lives until the endpoints have gone.
  Memory& Keep(Memory memory) { return *memory_.emplace_back(new Memory(std::move(memory))); }
  Memory& Registered(Peer& peer, Memory memory);
  const std::shared_ptr<Gpu>& gpu();
  EmulatedDevice& device() { return *EmulatedDevice::From(gpu()->device()); }
  Memory OnDevice(size_t size, size_t skew = 0) {
    return {gpu(), Must(device().Allocate(size + skew)), skew};
  }

  void OnLoop(const std::function<void()>& function);
  // Waits until `condition` holds on the loop.
  [[nodiscard]] bool Await(const std::function<bool()>& condition);
  // Sends messages both ways at once, and waits for them.
  void Exchange(size_t count, size_t longest, size_t batch = 1);
  // Moves one chunk from `a_` to `b_`, and waits for both completions.
  void Move(const IOBuf& source, const IOBuf& destination, uint32_t tag = 0);
  Status FailureOf(Peer& peer);
  void CloseAndDrain(Peer& peer);

  std::optional<sim::Fabric> fabric_;
  RdmaOptions options_;
  Peer a_;
  Peer b_;

 private:
  std::shared_ptr<EventLoop> loop_;
  std::optional<GpuSet> gpus_;
  std::shared_ptr<Gpu> gpu_;
  std::optional<sim::DeviceAttachment> attachment_;
  std::vector<std::unique_ptr<Memory>> memory_;
};

}  // namespace gdrpc::rdma
