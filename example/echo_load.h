#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

#include <gdrpc/example/node.h>
#include <gdrpc/gdrpc.h>

namespace gdrpc {

struct LoadResult {
  std::chrono::duration<double> elapsed{};
  uint64_t calls = 0;  // Those that came back right.
  std::chrono::duration<double, std::micro> p50{};
  std::chrono::duration<double, std::micro> p99{};
  Path path;  // Sampled from the first and last calls.
  uint64_t errors = 0;
  Status first_error;
};

// Keeps `depth` echo calls of `size` bytes in flight for `duration`, after one untimed round that
// grows the pools. It checks each reply's length and, in host memory, a stamp at both ends that
// changes with every call. Of many small calls in flight, a seventh are timed. An error ends the
// load early. It fails only if it cannot start.
Result<LoadResult> RunEchoLoad(const Node& node, const Channel& channel, size_t size, int depth,
                               std::chrono::nanoseconds duration);

}  // namespace gdrpc
