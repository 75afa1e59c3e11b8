#include <cstring>
#include <stdexcept>

#include <gdrpc/gpu/emulated_device.h>
#include <gdrpc/test/support/sim_nic/sim_device.h>

namespace gdrpc::sim {
namespace {

bool CopyIfBacked(std::byte* to, const std::byte* from, size_t size) {
  if (to == nullptr || from == nullptr) return false;
  std::memcpy(to, from, size);
  return true;
}

DeviceHooks EmulatedHooks(EmulatedDevice* device) {
  DeviceHooks hooks;
  hooks.contains = [device](const std::byte* address) {
    return EmulatedDevice::Owning(address).get() == device;
  };
  hooks.read = [](std::byte* host, std::byte* address, size_t size) {
    return CopyIfBacked(host, EmulatedDevice::Backing(address, size), size);
  };
  hooks.write = [](std::byte* address, const std::byte* host, size_t size) {
    return CopyIfBacked(EmulatedDevice::Backing(address, size), host, size);
  };
  hooks.exported = [](int fd, uint64_t offset, std::byte* address, size_t size) {
    const std::span<std::byte> range = EmulatedDevice::DmaBufRange(fd);
    return offset + size <= range.size() && range.data() + offset == address;
  };
  hooks.hides_writes = [device] {
    return device->remote_writes() != MemorySpace::RemoteWrites::kVisible;
  };
  return hooks;
}

DeviceHooks CudaHooks(DeviceBackend* device) {
  Result<Stream> created = device->CreateStream();
  if (!created.ok()) throw std::runtime_error(created.status().ToString());
  DeviceHooks hooks;
  hooks.contains = [device](const std::byte* address) {
    return device->CheckRange({const_cast<std::byte*>(address), 1}).ok();
  };
  const auto copy = [stream = std::make_shared<Stream>(std::move(*created))](
                        std::byte* to, const std::byte* from, size_t size) {
    return stream->Copy(to, from, size).ok() && stream->Synchronize().ok();
  };
  hooks.read = copy;
  hooks.write = copy;
  return hooks;
}

}  // namespace

DeviceAttachment::DeviceAttachment(Fabric& fabric, Device& device) : fabric_(fabric) {
  auto* backend = &dynamic_cast<DeviceBackend&>(device);
  device_ = backend->shared_from_this();
  EmulatedDevice* emulated = EmulatedDevice::From(device);
  DeviceHooks hooks = emulated != nullptr ? EmulatedHooks(emulated) : CudaHooks(backend);
  hooks.one_mapping = [backend](std::byte* address, size_t size) {
    const auto mappings = backend->SplitAtMappings({address, size});
    return !mappings.ok() || mappings->size() == 1;
  };
  id_ = fabric.AttachDevice(std::move(hooks));
  if (emulated != nullptr) {
    flush_observer_ = emulated->ObserveFlushes([this] { fabric_.FlushDevice(id_); });
  }
}

DeviceAttachment::~DeviceAttachment() {
  flush_observer_.reset();
  fabric_.DetachDevice(id_);
}

}  // namespace gdrpc::sim
