#pragma once

// What `load` measures. Each returns its figures, and fails on any error or wrong byte.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>

#include <gdrpc/example/node.h>

#include "arena.h"
#include "service.h"

namespace gdrpc::bench {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct Bench {
  const Node& node;
  std::string server;
  size_t depth;
  Seconds duration;
};

// Fetches the server's arena again and again, into a destination for each call in flight. With
// `also_copy` it then times Copy and CopyAsync on the same shape within this process.
Result<Json> MeasureOneWay(const Bench& bench, const ArenaShape& shape, bool also_copy);

// Starts small calls at a steady pace, on a channel that fetches one piece after another.
Result<Json> MeasureBeside(const Bench& bench, const ArenaShape& shape);

// Small calls that go round the connections in turn.
Result<Json> MeasureConnections(const Bench& bench, size_t connections);

// How both ends' resident memory grows over `calls` small calls, after a tenth as many.
Result<Json> MeasureMemory(const Bench& bench, uint64_t calls);

}  // namespace gdrpc::bench
