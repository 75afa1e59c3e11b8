#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include <gdrpc/butil/region.h>
#include <gdrpc/butil/status.h>

namespace gdrpc {

// Owns the memory of one region, which starts on a page and can be registered up to the end of its
// last page. Destroying it may block in the driver. Internal.
class RegionMemory {
 public:
  RegionMemory() = default;
  RegionMemory(const RegionMemory&) = delete;
  RegionMemory& operator=(const RegionMemory&) = delete;
  virtual ~RegionMemory() = default;

  virtual std::byte* data() const = 0;
  // Null unless it is host memory that another process can map.
  virtual FileRange file() const { return {}; }
};

// Thread-safe and blocking. Fails with kOutOfMemory if releasing other regions may help.
using RegionSource = std::function<Result<std::unique_ptr<RegionMemory>>(size_t size)>;

// `unit` is a power of two, and the result must not overflow.
constexpr size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) & ~(unit - 1); }

}  // namespace gdrpc
