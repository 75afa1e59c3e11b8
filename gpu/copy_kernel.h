#pragma once

// The gather and scatter kernels' per-thread body. It also compiles for the host, where tests run
// it thread by thread. Internal.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define GDRPC_DEVICE_FUNCTION __device__ __forceinline__
#define GDRPC_UNROLL _Pragma("unroll")
#define GDRPC_NO_UNROLL _Pragma("unroll 1")
#else
#define GDRPC_DEVICE_FUNCTION inline
#define GDRPC_UNROLL
#define GDRPC_NO_UNROLL
#endif

namespace gdrpc {

// A copy is cut into pieces of at most kMaxPieceSize. The GPU hands blocks to multiprocessors as
// they fall free, which balances pieces however uneven they are.
struct CopyPiece {
  uint64_t to;
  uint64_t from;
  uint64_t size;
};

inline constexpr size_t kMaxPieceSize = 65536;
inline constexpr uint32_t kCopyBlockThreads = 256;
inline constexpr uint32_t kSmallestGroup = 8;
// Each thread has this many 16-byte loads in flight, to hide the memory's latency.
inline constexpr uint32_t kCopyUnroll = 4;

// Pieces that the host has listed one by one, in pinned memory.
struct PieceTable {
  GDRPC_DEVICE_FUNCTION CopyPiece Piece(uint32_t index) const { return pieces[index]; }

  const CopyPiece* pieces;
};

// An address that is still to be looked up: `rest` plus the table entries that are not null.
struct PagedAddress {
  GDRPC_DEVICE_FUNCTION uint64_t Read() const {
    return (base != nullptr ? *base : 0) + (page != nullptr ? *page : 0) + rest;
  }

  const uint64_t* base;
  const uint64_t* page;
  uint64_t rest;
};

// One end of a PagedCopy: contiguous bytes, or a stretch of a page list. Its tables are in pinned
// memory, and start with the page and the allocation that hold the copy's first byte.
struct PagedSide {
  GDRPC_DEVICE_FUNCTION PagedAddress Find(uint64_t position) const {
    if (pages == nullptr) return {nullptr, nullptr, base + position};
    position += skip;
    const uint64_t piece = position / piece_size;
    const uint64_t page = piece / pieces_per_page;
    const uint64_t in_page = piece % pieces_per_page * piece_stride + position % piece_size;
    const uint64_t* entry = pages + page % page_count;
    if (bases == nullptr) return {nullptr, entry, base + in_page};
    return {bases + (first_page + page) / page_count, entry, in_page};
  }

  uint64_t base;
  const uint64_t* bases;  // Null if `base` is the only one.
  const uint64_t* pages;  // Offsets from a base. Null for contiguous bytes.
  uint64_t first_page;    // Where pages[0] is in the whole list,
  uint64_t page_count;    // which has this many pages for each allocation.
  uint64_t skip;          // Bytes of the first page that come before the copy.
  uint64_t piece_size;
  uint64_t pieces_per_page;
  uint64_t piece_stride;
};

// Pieces that the GPU works out for itself. Both ends are contiguous between cuts that are `step`
// apart, of which the first comes `lead` bytes before the copy.
struct PagedCopy {
  GDRPC_DEVICE_FUNCTION CopyPiece Piece(uint32_t index) const {
    const uint64_t start = index == 0 ? 0 : index * step - lead;
    const uint64_t end = (index + 1) * step - lead;
    // Each read is a round trip over the bus. With the divisions done first, they overlap.
    const PagedAddress target = to.Find(start);
    const PagedAddress origin = from.Find(start);
    return {target.Read(), origin.Read(), (end < size ? end : size) - start};
  }

  PagedSide to;
  PagedSide from;
  uint64_t size;
  uint64_t step;
  uint64_t lead;
};

// How a launch divides its threads. A block takes `per_block` pieces at a time, and gives each to a
// group of its threads.
struct CopyGrid {
  uint32_t pieces;
  uint32_t blocks;
  uint32_t per_block;
  uint32_t group;
};

// Groups are as small as can still move the average piece in one round. A block takes enough bytes
// to pay for reading its pieces over the bus, unless that would leave multiprocessors idle. A few
// blocks fill the bus, and more would only keep the application's kernels waiting. `count` is not
// 0.
inline CopyGrid ChooseCopyGrid(size_t count, size_t bytes, bool crosses_bus) {
  constexpr size_t kBusBlocks = 64;
  constexpr size_t kBlockBytes = 32768;
  constexpr size_t kFullGrid = 1024;
  const size_t average = std::max<size_t>(bytes / count, 1);
  uint32_t group = kSmallestGroup;
  while (group < kCopyBlockThreads && average > size_t{16} * kCopyUnroll * group) group *= 2;
  size_t per_block = kCopyBlockThreads / group;
  while (per_block < kCopyBlockThreads && 2 * per_block * average <= kBlockBytes &&
         2 * per_block * kFullGrid <= count) {
    per_block *= 2;
  }
  size_t blocks = (count + per_block - 1) / per_block;
  if (crosses_bus) blocks = std::min(blocks, kBusBlocks);
  return {static_cast<uint32_t>(count), static_cast<uint32_t>(blocks),
          static_cast<uint32_t>(per_block), group};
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
    CopyVector next[kCopyUnroll] = {};
    GDRPC_UNROLL
    for (uint32_t k = 0; k < kCopyUnroll; ++k) {
      const uint32_t i = first + k * group;
      if (i >= count) continue;
      const uint64_t aligned = from - shift + 16 * i;
      held[k] = memory.LoadVector(aligned);
      if (kShifted) next[k] = memory.LoadVector(aligned + 16);
    }
    GDRPC_UNROLL
    for (uint32_t k = 0; k < kCopyUnroll; ++k) {
      const uint32_t i = first + k * group;
      if (i >= count) continue;
      memory.StoreVector(to + 16 * i, kShifted ? ShiftVectors(held[k], next[k], shift) : held[k]);
    }
  }
}

// Thread `rank`'s share of a piece that `group` threads copy. The middle
// moves as aligned vectors. The ends, under 32 bytes each, move bytewise, and are long enough that
// no vector load reaches outside the piece. Begin lets a test's memory check that.
template <typename Memory>
GDRPC_DEVICE_FUNCTION void CopyShare(Memory& memory, CopyPiece piece, uint32_t rank,
                                     uint32_t group) {
  memory.Begin(piece);
  const auto size = static_cast<uint32_t>(piece.size);
  const auto shift = static_cast<uint32_t>((piece.from - piece.to) % 16);
  auto head = static_cast<uint32_t>((0 - piece.to) % 16);
  if (head < shift) head += 16;
  if (head > size) head = size;
  const uint32_t overread = (16 - shift) % 16;
  const uint32_t vectors = size - head > overread ? (size - head - overread) / 16 : 0;
  const uint32_t tail = head + 16 * vectors;

  if (shift == 0) {
    CopyVectors<false>(memory, piece.to + head, piece.from + head, 0, vectors, rank, group);
  } else {
    CopyVectors<true>(memory, piece.to + head, piece.from + head, shift, vectors, rank, group);
  }
  GDRPC_NO_UNROLL
  for (uint32_t end = rank; end < head + size - tail; end += group) {
    const uint32_t i = end < head ? end : end - head + tail;
    memory.StoreByte(piece.to + i, memory.LoadByte(piece.from + i));
  }
}

// A block takes its pieces from `first` on in two steps, each followed by a barrier. The tables are
// in host memory, so the first step brings the pieces into shared memory with one read over the
// bus.
struct CopyBlockState {
  CopyPiece pieces[kCopyBlockThreads];
};

template <typename Pieces>
GDRPC_DEVICE_FUNCTION void FetchPieces(CopyBlockState& state, const Pieces& pieces, CopyGrid grid,
                                       uint32_t first, uint32_t thread) {
  if (thread < grid.per_block && first + thread < grid.pieces) {
    state.pieces[thread] = pieces.Piece(first + thread);
  }
}

template <typename Memory>
GDRPC_DEVICE_FUNCTION void MovePieces(Memory& memory, const CopyBlockState& state, CopyGrid grid,
                                      uint32_t first, uint32_t thread) {
  const uint32_t groups = kCopyBlockThreads / grid.group;
  for (uint32_t i = thread / grid.group; i < grid.per_block && first + i < grid.pieces;
       i += groups) {
    CopyShare(memory, state.pieces[i], thread % grid.group, grid.group);
  }
}

}  // namespace gdrpc
