#pragma once

// The memory that the ceilings move.

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>
#include <vector>

#include <gdrpc/butil/status.h>

namespace gdrpc::bench {

struct Free {
  void operator()(void* data) const { std::free(data); }
};
using Buffer = std::unique_ptr<std::byte[], Free>;

// Page-aligned and written, since unwritten pages are all one cached page of zeros.
Result<Buffer> WrittenBuffer(size_t size);

// What a one-way job moves.
struct JobShape {
  size_t total_size() const;

  std::vector<size_t> allocations;
  size_t page_size = 0;  // With 0, each allocation is one piece. Otherwise all are equally large.
};

// One side of a job: its allocations, as pieces in the order of the transfer.
class JobMemory {
 public:
  // `seed` shuffles the pages.
  static Result<JobMemory> Allocate(const JobShape& shape, uint64_t seed);

  std::span<const iovec> pieces() const { return pieces_; }

  // Gives each byte a value that follows from its place in the transfer.
  void Fill();
  Status Check() const;

 private:
  std::vector<Buffer> allocations_;
  std::vector<iovec> pieces_;
};

}  // namespace gdrpc::bench
