#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include <fmt/core.h>

#include <gdrpc/butil/units.h>

#include "memory.h"

namespace gdrpc::bench {
namespace {

// Calls visit(place, expected, size) for each word of a piece, until it says no.
template <typename Visit>
bool ForEachWord(const iovec& piece, uint64_t index, Visit visit) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  auto* place = static_cast<std::byte*>(piece.iov_base);
  uint64_t word = ((index << 32) + 1) * kOdd;
  size_t left = piece.iov_len;
  for (; left >= sizeof(word); left -= sizeof(word), place += sizeof(word), word += kOdd) {
    if (!visit(place, word, sizeof(word))) return false;
  }
  return visit(place, word, left);
}

}  // namespace

Result<Buffer> WrittenBuffer(size_t size) {
  void* data = nullptr;
  if (posix_memalign(&data, 4 * kKiB, size) != 0) {
    return Status(Code::kOutOfMemory, "cannot allocate " + FormatSize(size));
  }
  std::memset(data, 0xa5, size);
  return Buffer(static_cast<std::byte*>(data));
}

size_t JobShape::total_size() const { return std::reduce(allocations.begin(), allocations.end()); }

Result<JobMemory> JobMemory::Allocate(const JobShape& shape, uint64_t seed) {
  std::vector<size_t> ids(shape.page_size == 0 ? 1 : shape.allocations.front() / shape.page_size);
  std::iota(ids.begin(), ids.end(), 0);
  std::shuffle(ids.begin(), ids.end(), std::mt19937_64(seed));

  JobMemory memory;
  for (const size_t size : shape.allocations) {
    GDRPC_ASSIGN_OR_RETURN(Buffer buffer, WrittenBuffer(size));
    const size_t piece = size / ids.size();
    for (const size_t id : ids) memory.pieces_.push_back({&buffer[id * piece], piece});
    memory.allocations_.push_back(std::move(buffer));
  }
  return memory;
}

void JobMemory::Fill() {
  for (size_t i = 0; i < pieces_.size(); ++i) {
    ForEachWord(pieces_[i], i, [](std::byte* place, uint64_t word, size_t size) {
      std::memcpy(place, &word, size);
      return true;
    });
  }
}

Status JobMemory::Check() const {
  for (size_t i = 0; i < pieces_.size(); ++i) {
    const bool right = ForEachWord(pieces_[i], i, [](std::byte* place, uint64_t word, size_t size) {
      return std::memcmp(place, &word, size) == 0;
    });
    if (!right) return {Code::kBadResponse, fmt::format("piece {} has wrong bytes", i)};
  }
  return {};
}

}  // namespace gdrpc::bench
