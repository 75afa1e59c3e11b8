#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <nlohmann/json.hpp>

#include <gdrpc/example/node.h>
#include <gdrpc/example/own_memory.h>
#include <gdrpc/gdrpc.h>

namespace gdrpc::bench {

struct ArenaShape {
  size_t piece_size = 0;  // What one call moves.
  size_t pieces = 1;
  size_t page_size = 0;  // With 0, a piece is contiguous.
  uint64_t seed = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ArenaShape, piece_size, pieces, page_size, seed)

// One side's memory for a transfer. Contiguous pieces are pool memory, or with --heap unregistered
// heap memory. Pages are shuffled over one registered allocation, as in kv_transfer.
class Arena {
 public:
  enum Side { kSource, kDestination };  // Their pages are in different orders.

  static Result<Arena> Allocate(const Node& node, const ArenaShape& shape, Side side);

  // Each keeps its memory alive.
  const std::vector<IOBuf>& pieces() const { return pieces_; }

  // With the bytes that follow from the seed.
  Status Fill();
  Status Check() const;

  Status Clear(const Node& node);

 private:
  uint64_t seed_ = 0;
  std::vector<MemoryRange> ranges_;
  OwnMemory memory_;
  Registration registration_;
  std::vector<IOBuf> pieces_;
};

}  // namespace gdrpc::bench
