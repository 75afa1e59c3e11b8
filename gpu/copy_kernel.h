#pragma once

// The gather and scatter kernel's per-thread body. It also compiles for the host, where tests run
// it thread by thread. Internal.

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define GDRPC_DEVICE_FUNCTION __device__ __forceinline__
#define GDRPC_UNROLL _Pragma("unroll")
#else
#define GDRPC_DEVICE_FUNCTION inline
#define GDRPC_UNROLL
#endif

namespace gdrpc {

// The host cuts segments into pieces of at most kMaxPieceSize. The GPU hands blocks to
// multiprocessors as they fall free, which balances segments however uneven they are.
struct CopyPiece {
  uint64_t to;
  uint64_t from;
  uint64_t size;
};

inline constexpr size_t kMaxPieceSize = 65536;
inline constexpr uint32_t kCopyBlockThreads = 256;
inline constexpr uint32_t kSmallestGroup = 32;
// Each thread has this many 16-byte loads in flight, to hide the memory's latency.
inline constexpr uint32_t kCopyUnroll = 4;

// How a launch divides its threads: each piece gets a group of them, within one block.
struct CopyGrid {
  uint32_t blocks;
  uint32_t group;
};

// Groups are as small as can still move the average piece in one round. `count` is not 0.
inline CopyGrid ChooseCopyGrid(size_t count, size_t bytes) {
  uint32_t group = kSmallestGroup;
  while (group < kCopyBlockThreads && bytes / count > size_t{16} * kCopyUnroll * group) group *= 2;
  const size_t per_block = kCopyBlockThreads / group;
  return {static_cast<uint32_t>((count + per_block - 1) / per_block), group};
}

struct alignas(16) CopyVector {
  uint64_t low;
  uint64_t high;
};

// The 16 bytes that start `shift` bytes, 1 to 15, into `first`. GPUs are little-endian.
GDRPC_DEVICE_FUNCTION CopyVector ShiftVectors(CopyVector first, CopyVector second, uint32_t shift) {
  const bool upper = shift >= 8;
  const uint64_t a = upper ? first.high : first.low;
  const uint64_t b = upper ? second.low : first.high;
  const uint64_t c = upper ? second.high : second.low;
  const uint32_t bits = shift % 8 * 8;
  // Two steps to the left, since a shift by 64 is undefined.
  return {a >> bits | b << 1 << (63 - bits), b >> bits | c << 1 << (63 - bits)};
}

// `to` and `from - shift` are aligned.
template <bool kShifted, typename Memory>
GDRPC_DEVICE_FUNCTION void CopyVectors(Memory& memory, uint64_t to, uint64_t from, uint32_t shift,
                                       uint32_t count, uint32_t rank, uint32_t group) {
  for (uint32_t first = rank; first < count; first += kCopyUnroll * group) {
    CopyVector held[kCopyUnroll] = {};
    GDRPC_UNROLL
    for (uint32_t k = 0; k < kCopyUnroll; ++k) {
      const uint32_t i = first + k * group;
      if (i >= count) continue;
      const uint64_t aligned = from - shift + 16 * i;
      held[k] = memory.LoadVector(aligned);
      if (kShifted) held[k] = ShiftVectors(held[k], memory.LoadVector(aligned + 16), shift);
    }
    GDRPC_UNROLL
    for (uint32_t k = 0; k < kCopyUnroll; ++k) {
      const uint32_t i = first + k * group;
      if (i < count) memory.StoreVector(to + 16 * i, held[k]);
    }
  }
}

// Thread `rank`'s share of a piece that `group` threads copy, at least kSmallestGroup. The middle
// moves as aligned vectors. The ends, under 32 bytes each, move bytewise, and are long enough that
// no vector load reaches outside the piece.
template <typename Memory>
GDRPC_DEVICE_FUNCTION void CopyShare(Memory& memory, CopyPiece piece, uint32_t rank,
                                     uint32_t group) {
  const auto size = static_cast<uint32_t>(piece.size);
  const auto shift = static_cast<uint32_t>((piece.from - piece.to) % 16);
  auto head = static_cast<uint32_t>((0 - piece.to) % 16);
  if (head < shift) head += 16;
  if (head > size) head = size;
  const uint32_t overread = (16 - shift) % 16;
  const uint32_t vectors = size - head > overread ? (size - head - overread) / 16 : 0;
  const uint32_t tail = head + 16 * vectors + rank;

  if (shift == 0) {
    CopyVectors<false>(memory, piece.to + head, piece.from + head, 0, vectors, rank, group);
  } else {
    CopyVectors<true>(memory, piece.to + head, piece.from + head, shift, vectors, rank, group);
  }
  if (rank < head) memory.StoreByte(piece.to + rank, memory.LoadByte(piece.from + rank));
  if (tail < size) memory.StoreByte(piece.to + tail, memory.LoadByte(piece.from + tail));
}

// A block works in two steps with a barrier between them. The table is in host memory, so the first
// step brings the block's pieces into shared memory with one read over the bus.
struct CopyBlockState {
  CopyPiece pieces[kCopyBlockThreads / kSmallestGroup];
};

GDRPC_DEVICE_FUNCTION void FetchPieces(CopyBlockState& state, const CopyPiece* table,
                                       uint32_t count, uint32_t group, uint32_t block,
                                       uint32_t thread) {
  const uint32_t per_block = kCopyBlockThreads / group;
  if (thread >= per_block) return;
  const uint32_t index = block * per_block + thread;
  state.pieces[thread] = index < count ? table[index] : CopyPiece{0, 0, 0};
}

template <typename Memory>
GDRPC_DEVICE_FUNCTION void MovePieces(Memory& memory, const CopyBlockState& state, uint32_t group,
                                      uint32_t thread) {
  CopyShare(memory, state.pieces[thread / group], thread % group, group);
}

}  // namespace gdrpc
