#pragma once

// Chooses which calls kv_transfer cancels, and when.

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <random>
#include <vector>

#include <gdrpc/example/kv_transfer/job.h>

namespace gdrpc::kv {

struct CancelPoint {
  enum When { kNever, kAtOnce, kOnceGranted, kOnceMoved };

  bool ReachedBy(const Progress& progress) const {
    return (when == kOnceGranted && progress.granted >= bytes) ||
           (when == kOnceMoved && progress.moved >= bytes);
  }

  When when = kNever;
  size_t bytes = 0;
  // A layer that moves as one chunk, as between GPUs on shm, reports nothing until it is over. For
  // kOnceMoved, the call is then cancelled this long after the grant, to race the copy.
  std::chrono::nanoseconds delay{};
};

// One point for each layer. Three in four of the cancels come after the transfer has begun.
inline std::vector<CancelPoint> PlanCancels(const Job& job, double fraction,
                                            std::mt19937_64& random) {
  constexpr std::array kTurns = {CancelPoint::kOnceGranted, CancelPoint::kOnceMoved,
                                 CancelPoint::kOnceMoved, CancelPoint::kAtOnce};
  const size_t rounded = std::lround(fraction * static_cast<double>(job.layers));
  const size_t count = std::max<size_t>(rounded, fraction > 0 ? 1 : 0);
  const std::vector<uint32_t> layers = Shuffled(job.layers, random);
  std::vector<CancelPoint> points(job.layers);
  for (size_t i = 0; i < count; ++i) {
    const CancelPoint::When when = kTurns[i % kTurns.size()];
    // Within the first half, so that more bytes are still on their way.
    const size_t latest = job.layer_size() / (when == CancelPoint::kOnceMoved ? 2 : 1);
    CancelPoint& point = points[layers[i]];
    point.when = when;
    point.bytes = std::uniform_int_distribution<size_t>(1, std::max<size_t>(latest, 1))(random);
    // From about a round trip to about an emulated copy.
    point.delay = std::chrono::microseconds(20 << std::uniform_int_distribution(0, 7)(random));
  }
  return points;
}

}  // namespace gdrpc::kv
