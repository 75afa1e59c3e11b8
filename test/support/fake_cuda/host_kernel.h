#pragma once

// Runs the copy kernel's own body on the CPU, thread by thread.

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

  CopyVector LoadVector(uint64_t address) { return Load<CopyVector>(address); }
  uint8_t LoadByte(uint64_t address) { return Load<uint8_t>(address); }
  void StoreVector(uint64_t address, CopyVector value) { Store(address, value); }
  void StoreByte(uint64_t address, uint8_t value) { Store(address, value); }

  CopyPiece piece{};
  size_t faults = 0;
  size_t bytes_stored = 0;
};

inline CheckedMemory RunCopyKernel(const CopyPiece* table, uint32_t count, CopyGrid grid) {
  CheckedMemory memory;
  for (uint32_t block = 0; block < grid.blocks; ++block) {
    CopyBlockState state{};
    for (uint32_t thread = 0; thread < kCopyBlockThreads; ++thread) {
      FetchPieces(state, table, count, grid.group, block, thread);
    }
    for (uint32_t thread = 0; thread < kCopyBlockThreads; ++thread) {
      memory.piece = state.pieces[thread / grid.group];
      MovePieces(memory, state, grid.group, thread);
    }
  }
  return memory;
}

}  // namespace gdrpc::test
