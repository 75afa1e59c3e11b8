#include <gdrpc/gpu/copy_kernel.h>

namespace gdrpc {

// Device and pinned memory are both in the global address space.
struct GlobalMemory {
  template <typename T>
  static __device__ __forceinline__ T* At(uint64_t address) {
    T* pointer = reinterpret_cast<T*>(address);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }

  __device__ CopyVector LoadVector(uint64_t address) const { return *At<CopyVector>(address); }
  __device__ void StoreVector(uint64_t address, CopyVector value) const {
    *At<CopyVector>(address) = value;
  }
  __device__ uint8_t LoadByte(uint64_t address) const { return *At<uint8_t>(address); }
  __device__ void StoreByte(uint64_t address, uint8_t value) const {
    *At<uint8_t>(address) = value;
  }
};

extern "C" __global__ void __launch_bounds__(kCopyBlockThreads)
    gdrpc_copy_pieces(const CopyPiece* table, uint32_t count, uint32_t group) {
  __shared__ CopyBlockState state;
  FetchPieces(state, table, count, group, blockIdx.x, threadIdx.x);
  __syncthreads();
  GlobalMemory memory;
  MovePieces(memory, state, group, threadIdx.x);
}

static __device__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void gdrpc_delay(uint64_t nanoseconds) {
  const uint64_t start = Nanoseconds();
  while (Nanoseconds() - start < nanoseconds) {
  }
}

}  // namespace gdrpc
