#include <gdrpc/gpu/cuda_device.h>

#include "stream_ordered.h"

namespace gdrpc {

Status WithStreamOrderedAllocator(Gpu& gpu, size_t size,
                                  const std::function<Status(const AllocateAndFree&)>& use) {
  auto* cuda = dynamic_cast<CudaDevice*>(&gpu.device());
  if (cuda == nullptr) return {};
  const CudaDriver& cu = cuda->driver();
  const auto allocate =
      reinterpret_cast<PFN_cuMemAllocAsync_v11020>(cu.Find("cuMemAllocAsync", 11020));
  const auto free = reinterpret_cast<PFN_cuMemFreeAsync_v11020>(cu.Find("cuMemFreeAsync", 11020));
  if (allocate == nullptr || free == nullptr) return {};
  GDRPC_ASSIGN_OR_RETURN(const Stream stream, cuda->CreateStream());
  auto* handle = static_cast<CUstream>(stream.handle());
  const CudaScope scope = cuda->Enter();
  return use([&]() -> Status {
    CUdeviceptr address = 0;
    GDRPC_RETURN_IF_ERROR(cu.Check(allocate(&address, size, handle), "cuMemAllocAsync"));
    return cu.Check(free(address, handle), "cuMemFreeAsync");
  });
}

}  // namespace gdrpc
