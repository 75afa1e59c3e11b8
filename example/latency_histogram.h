#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>

namespace gdrpc {

// Counts durations in a fixed set of buckets, 64 for each power of two, so a quantile is within 1%.
// For one thread at a time.
class LatencyHistogram {
 public:
  void Record(std::chrono::nanoseconds latency) {
    const uint64_t value = std::max<int64_t>(latency.count(), 0);
    const unsigned shift = std::bit_width(value / (2 * kSteps));
    ++counts_[shift * kSteps + (value >> shift)];
  }

  uint64_t count() const {
    uint64_t total = 0;
    for (const uint64_t bucket : counts_) total += bucket;
    return total;
  }

  // The duration that `fraction` of those recorded do not exceed, or 0 if there are none.
  std::chrono::nanoseconds Quantile(double fraction) const {
    const auto rank = static_cast<uint64_t>(std::ceil(fraction * static_cast<double>(count())));
    size_t bucket = 0;
    for (uint64_t seen = counts_[0]; seen < rank;) seen += counts_[++bucket];
    const size_t shift = std::max<size_t>(bucket / kSteps, 1) - 1;
    const uint64_t lowest = (bucket - shift * kSteps) << shift;
    return std::chrono::nanoseconds(lowest + (uint64_t{1} << shift) / 2);
  }

 private:
  static constexpr size_t kSteps = 64;
  std::array<uint64_t, 64 * kSteps> counts_{};
};

}  // namespace gdrpc
