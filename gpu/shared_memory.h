#pragma once

// Memory that one process exports and another maps. Internal.

#include <cstddef>
#include <memory>
#include <string>

#include <gdrpc/butil/status.h>
#include <gdrpc/butil/unique_fd.h>

namespace gdrpc {

// How another process can map the next bytes of a device range.
struct SharedPiece {
  static constexpr size_t kMaxHandleSize = 512;

  UniqueFd fd;         // Invalid for a legacy IPC handle.
  std::string handle;  // Opaque. The importer checks it.
  size_t size = 0;     // How many bytes of the range it covers. Not 0.
  // A mapping keeps the memory alive. If not, the owner must wait for importers before freeing it.
  bool counted = true;
};

// Another process's device memory, only to be read. It keeps its backend alive, and destroying it
// may block. For one thread at a time.
class Mapping {
 public:
  virtual ~Mapping() = default;

  // Takes the pieces in order, until their sizes add up. It neither takes over the descriptor nor
  // looks at `counted`. After a failure the mapping can only be destroyed.
  virtual Status Add(const SharedPiece& piece) = 0;
  // The range's first byte. Null until the mapping is complete.
  virtual std::byte* data() const = 0;
};

// Maps part of a memfd for reading, from any offset, until the result is dropped. Fails unless the
// file holds the range and is sealed against shrinking, so that no read can fault. A forked child
// does not inherit the mapping.
Result<std::shared_ptr<std::byte>> MapSharedFile(int fd, size_t offset, size_t size);

// The check that MapSharedFile makes.
Status CheckSharedFile(int fd, size_t offset, size_t size);

}  // namespace gdrpc
