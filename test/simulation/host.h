#pragma once

// What a runtime gives the protocol: pools, GPUs, streams and threads.

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <string_view>
#include <tuple>
#include <vector>

#include <gdrpc/butil/memory_space.h>
#include <gdrpc/butil/region.h>
#include <gdrpc/rpc/bulk/environment.h>
#include <gdrpc/test/simulation/memory.h>

namespace gdrpc::simulation {

class FakeGpu final : public MemorySpace {
 public:
  FakeGpu(World& world, Memory& memory, Process& process);

  // Where a flush is needed, the bytes stay out of sight until one, or until RevealWrites.
  void WriteFromNic(std::byte* address, Bytes bytes);
  void RevealWrites() { Reveal(hidden_.size()); }

  std::string_view name() const override { return "simulated"; }
  RemoteWrites remote_writes() const override { return remote_writes_; }
  void Copy(IOBuf destination, IOBuf source, Done done) override;
  void FlushRemoteWrites(Done done) override;

  // Only a real NIC asks for these.
  Result<UniqueFd> ExportDmaBuf(std::span<std::byte> /*range*/) override { return Unsupported(); }
  Result<std::vector<std::span<std::byte>>> SplitAtMappings(
      std::span<std::byte> /*range*/) override {
    return Unsupported();
  }
  Result<std::byte*> PinnableAddress(std::byte* /*address*/) override { return Unsupported(); }

 private:
  struct HiddenWrite {
    std::byte* address;
    std::vector<std::byte> bytes;
  };

  static Status Unsupported() { return {Code::kUnsupported, "the simulated GPU has no driver"}; }
  void Reveal(size_t end);
  void Submit(std::function<void()> work);

  World& world_;
  Memory& memory_;
  Process& process_;
  const RemoteWrites remote_writes_;
  std::vector<HiddenWrite> hidden_;
  size_t revealed_ = 0;
};

// Runs tasks in any order, and now and then has no thread for one.
class FakeThreads final : public Executor {
 public:
  // `refusal` is how the library reports that.
  FakeThreads(World& world, Process& process, Step step, std::string_view refusal)
      : world_(world), process_(process), step_(step), refusal_(refusal) {}

  bool PostTask(Task* task) override;

 private:
  World& world_;
  Process& process_;
  const Step step_;
  const std::string_view refusal_;
};

// A StreamHandle points to one of these: the work that the user has queued.
using Kernel = std::function<void()>;

class Host final : public Services {
 public:
  // The schedule's attachments are no larger than `scale`.
  Host(World& world, Memory& memory, Process& process, std::string_view name,
       const RuntimeOptions& options, size_t scale);

  World& world;
  Memory& memory;
  Process& process;
  const std::string_view name;
  std::array<FakeGpu, 2> gpus;
  FakeThreads workers;

  Environment environment() { return {process.loop, this}; }
  MemorySpace* SpaceOf(Location location) {
    return location.kind == MemoryKind::kHost ? nullptr : &gpus[location.device];
  }
  // What Runtime::Allocate gives the user. It is outside the budgets.
  Region& UserPool(Location location);
  // Other connections take all of every pool for a few milliseconds.
  void Squeeze();
  // Whether NICs need not register it.
  bool IsStaging(const Region* region) const;

  const RuntimeOptions& options() const override { return options_; }
  Executor& chores() override { return chores_; }
  IOBuf TryAllocate(const MemoryRequest& request) override;
  Result<IOBuf> Allocate(const MemoryRequest& request) override;
  Location DefaultDeviceLanding() const override { return default_landing_; }
  Status AfterStream(StreamHandle stream, std::function<void(Status)> done) override;
  void CountFallback(Fallback fallback, std::string_view detail) override;
  void CountStaged(size_t bytes) override { world.count.staged_bytes += bytes; }

 private:
  struct Pool {
    Pool(Location location, MemorySpace* space, bool staging)
        : region({}, location, space, nullptr), staging(staging) {}

    Region region;
    const bool staging;
    size_t grown = 0;
    size_t used = 0;
  };

  Pool& PoolFor(const MemoryRequest& request);
  IOBuf Take(Pool& pool, size_t size);

  const RuntimeOptions options_;
  FakeThreads chores_;
  const Location default_landing_;
  const size_t landing_budget_;
  std::map<std::tuple<MemoryRequest::Purpose, MemoryKind, int>, Pool> pools_;
  TimePoint squeezed_until_;
};

}  // namespace gdrpc::simulation
