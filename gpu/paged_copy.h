#pragma once

// Describes a copy to or from page lists so that the GPU can expand it. The host's work is then one
// memcpy of the page offsets, whatever the number of allocations and pieces. Internal.

#include <cstddef>
#include <cstdint>
#include <optional>

#include <gdrpc/butil/block.h>
#include <gdrpc/gpu/copy_kernel.h>

namespace gdrpc {

// What a PagedCopy refers to, in pinned memory.
struct PageTables {
  static constexpr size_t kPages = 32768;
  static constexpr size_t kBases = 1024;

  struct Side {
    uint64_t pages[kPages];
    uint64_t bases[kBases];
  };
  Side to;
  Side from;
};

// The copy of the references' first bytes: at most `max_size`, which is not 0, and as many as take
// `max_pages` entries of a table. Pages that turn out to adjoin become contiguous bytes. Empty if
// listing the pieces is better, because they are few or the two ends cut them too differently.
std::optional<PagedCopy> DescribePages(const BlockRef& to, const BlockRef& from, size_t max_size,
                                       size_t max_pages, PageTables& tables);

inline size_t CountPieces(const PagedCopy& copy) {
  return (copy.lead + copy.size + copy.step - 1) / copy.step;
}

}  // namespace gdrpc
