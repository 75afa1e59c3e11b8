#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include <gdrpc/gpu/gpu_set.h>
#include <gdrpc/gpu/pool.h>
#include <gdrpc/rpc/bulk/environment.h>
#include <gdrpc/rpc/runtime.h>

namespace gdrpc {

// All the pools of a runtime, and which one serves what. Thread-safe.
class MemoryPools {
 public:
  // Both outlive this object.
  MemoryPools(const RuntimeOptions& options, GpuSet& gpus)
      : options_(options), gpus_(gpus), host_(Pool::ForHost(options.host_pool)) {}

  // For the user.
  Result<IOBuf> Allocate(size_t size, Location location);
  // The region of a user's pool that holds the whole range, or null.
  std::shared_ptr<Region> FindRegion(const void* data, size_t size) const;

  // As in Services.
  IOBuf TryAllocate(const MemoryRequest& request);
  Result<IOBuf> Allocate(const MemoryRequest& request);

  void Report(RuntimeStats& stats) const;

 private:
  using StagingKey = std::tuple<MemoryRequest::Purpose, MemoryKind, int, const Registrar*>;

  static StagingKey KeyOf(const MemoryRequest& request);
  // Null if the GPU is not open.
  Pool* FindPool(Location location) const;
  Result<Pool*> OpenPool(Location location);
  Pool* FindStagingPool(const MemoryRequest& request) const;
  Result<Pool*> OpenStagingPool(const MemoryRequest& request);

  const RuntimeOptions& options_;
  GpuSet& gpus_;
  const std::shared_ptr<Pool> host_;
  mutable std::mutex mutex_;
  std::map<StagingKey, std::shared_ptr<Pool>> staging_;
};

}  // namespace gdrpc
