#pragma once

// How a NIC reaches memory: by keys, and through the hooks of attached devices.

#include <span>
#include <string>
#include <vector>

#include <gdrpc/test/support/sim_nic/objects.h>

namespace gdrpc::sim {

struct Piece {
  std::byte* address = nullptr;
  size_t size = 0;
  AttachedDevice* device = nullptr;
};

// Checks the entries' keys, protection domain, bounds and access. Returns what is wrong, or else
// nothing, having put their memory in `pieces`.
std::string Resolve(const Qp& qp, std::span<const ibv_sge> sges, bool writing,
                    std::vector<Piece>& pieces);

// Moves `length` bytes, which must fit both lists. False if device memory has gone.
bool Transfer(std::span<const Piece> from, std::span<const Piece> to, size_t length);

uint64_t DeviceBytes(std::span<const Piece> pieces, size_t length);

// Makes the hidden writes that overlap the range visible. False if their memory has gone.
bool RevealWrites(AttachedDevice& device, uint64_t begin = 0, uint64_t end = kUnlimited);

}  // namespace gdrpc::sim
