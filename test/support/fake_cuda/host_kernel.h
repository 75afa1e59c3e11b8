#pragma once

// Runs the copy kernels' own body on the CPU, thread by thread.

#include <cstring>

#include <gdrpc/gpu/copy_kernel.h>

namespace gdrpc::test {

// Notes any access that is misaligned or outside the piece, and does not make it. A guard page
// would miss an aligned load that runs only a few bytes over.
struct CheckedMemory {
  bool Allows(uint64_t start, uint64_t address, size_t size) {
    const bool good =
        address % size == 0 && address >= start && address + size <= start + piece.size;
    faults += good ? 0 : 1;
    return good;
  }
  template <typename T>
  T Load(uint64_t address) {
    T value{};
    if (Allows(piece.from, address, sizeof(T))) {
      std::memcpy(&value, reinterpret_cast<void*>(address), sizeof(T));
    }
    return value;
  }
  template <typename T>
  void Store(uint64_t address, T value) {
    if (!Allows(piece.to, address, sizeof(T))) return;
    std::memcpy(reinterpret_cast<void*>(address), &value, sizeof(T));
    bytes_stored += sizeof(T);
  }

  void Begin(CopyPiece next) { piece = next; }
  CopyVector LoadVector(uint64_t address) { return Load<CopyVector>(address); }
  uint8_t LoadByte(uint64_t address) { return Load<uint8_t>(address); }
  void StoreVector(uint64_t address, CopyVector value) { Store(address, value); }
  void StoreByte(uint64_t address, uint8_t value) { Store(address, value); }

  CopyPiece piece{};
  size_t faults = 0;
  size_t bytes_stored = 0;
};

// `Pieces` gives addresses that the CPU can use.
template <typename Pieces>
CheckedMemory RunCopyKernel(const Pieces& pieces, CopyGrid grid) {
  CheckedMemory memory;
  for (uint32_t block = 0; block < grid.blocks; ++block) {
    CopyBlockState state{};
    for (uint32_t first = block * grid.per_block; first < grid.pieces;
         first += grid.blocks * grid.per_block) {
      for (uint32_t thread = 0; thread < kCopyBlockThreads; ++thread) {
        FetchPieces(state, pieces, grid, first, thread);
      }
      for (uint32_t thread = 0; thread < kCopyBlockThreads; ++thread) {
        MovePieces(memory, state, grid, first, thread);
      }
    }
  }
  return memory;
}

}  // namespace gdrpc::test
