#pragma once

// Where a chunk's bytes lie in the sender's regions: the body of a chunk notice after its tag.

#include <memory>
#include <vector>

#include <gdrpc/rpc/transport/shm/exports.h>
#include <gdrpc/rpc/transport/shm/imports.h>

namespace gdrpc::shm {

// A chunk of a page list has at most this many pages, so that its notice stays within the limit.
inline constexpr size_t kMaxPagesInChunk = 256 << 10;

// Writes the notice, or else offers the regions that the peer has yet to map and returns false.
// All of `chunk` is in regions that the peer can map.
bool WriteChunkNotice(Line& line, Exports& exports, const IOBuf& chunk, uint32_t tag);

// The peer's bytes, in this process's mappings.
struct Source {
  IOBuf bytes;
  std::vector<std::shared_ptr<const Import>> regions;  // They keep the mappings.
};

// Checks that every byte lies in a mapped region, and that there are at most `limit`. Device memory
// is seen from `destination`, which may be null, if that can reach it.
Result<Source> ReadSourceList(Bytes list, const Imports& imports, const MemorySpace* destination,
                              size_t limit);

}  // namespace gdrpc::shm
