#include <gdrpc/gpu/emulated_device.h>
#include <gdrpc/test/gpu/backends.h>

namespace gdrpc::test {

Result<DeviceMemory> AllocateMappings(Gpu& gpu, size_t count, size_t mapping_size) {
  return EmulatedDevice::From(gpu.device())->AllocateMappings(count, mapping_size);
}

Result<DeviceMemory> AllocateManaged(Gpu& gpu, size_t size) {
  return EmulatedDevice::From(gpu.device())->AllocateManaged(size);
}

Result<std::shared_ptr<void>> CaptureGraph(Gpu&, StreamHandle) {
  return Status(Code::kUnsupported, "this build has no CUDA");
}

}  // namespace gdrpc::test
