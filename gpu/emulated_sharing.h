#pragma once

// Emulated device memory between processes. Internal.
//
// A VMM piece comes with the memfd that holds its allocation. A legacy piece names the descriptor
// of the device's own memfd, which the importer opens through /proc while the owner lives.

#include <atomic>
#include <memory>
#include <span>

#include <gdrpc/gpu/device_backend.h>
#include <gdrpc/gpu/emulated_memory.h>

namespace gdrpc {

// `rest` lies in the allocation.
Result<SharedPiece> ExportEmulated(int ordinal, const EmulatedMemory::Allocation& allocation,
                                   std::span<std::byte> rest);

// `device` owns `memory` and `peer_access`.
std::unique_ptr<Mapping> NewEmulatedMapping(std::shared_ptr<DeviceBackend> device,
                                            const EmulatedMemory& memory,
                                            const std::atomic<bool>& peer_access, size_t size);

}  // namespace gdrpc
