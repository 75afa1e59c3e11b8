#include <algorithm>
#include <vector>

#include "call_chains.h"
#include "scenarios.h"
#include "small_call.h"

namespace gdrpc::bench {
namespace {

// Keeps small calls in flight, which go round the channels in turn.
class SmallLoad {
 public:
  SmallLoad(const std::vector<Channel>& channels, size_t depth)
      : channels_(channels), slots_(depth) {}

  // Makes at least `calls` calls, goes on for at least `duration`, and returns how many it made.
  Result<uint64_t> Run(uint64_t calls, Seconds duration = {}) {
    calls_each_ = (calls + slots_.size() - 1) / slots_.size();
    end_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(duration);
    for (Slot& slot : slots_) {
      slot.ended = 0;
      chains_.Add();
      Start(slot);
    }
    GDRPC_RETURN_IF_ERROR(chains_.Wait());
    uint64_t made = 0;
    for (const Slot& slot : slots_) made += slot.ended;
    return made;
  }

  std::string path() const { return slots_[0].call.controller().response_path().ToString(); }

 private:
  struct Slot {
    uint64_t ended = 0;
    SmallCall call;
  };

  void Start(Slot& slot) {
    const uint64_t number = slot.ended * slots_.size() + (&slot - slots_.data());
    slot.call.Start(channels_[number % channels_.size()], number, [this, &slot](const Status&) {
      const Status status = slot.call.Check();
      const bool done = ++slot.ended >= calls_each_ && Clock::now() >= end_;
      status.ok() && !done ? Start(slot) : chains_.End(status);
    });
  }

  const std::vector<Channel>& channels_;
  uint64_t calls_each_ = 0;
  Clock::time_point end_;
  CallChains chains_;
  std::vector<Slot> slots_;
};

Result<std::vector<Channel>> Connect(const Bench& bench, size_t count) {
  std::vector<Channel> channels;
  while (channels.size() < count) {
    GDRPC_ASSIGN_OR_RETURN(Channel channel, bench.node.Connect(bench.server));
    channels.push_back(std::move(channel));
  }
  return channels;
}

}  // namespace

Result<Json> MeasureConnections(const Bench& bench, size_t connections) {
  GDRPC_ASSIGN_OR_RETURN(const std::vector<Channel> channels, Connect(bench, connections));
  SmallLoad load(channels, bench.depth);
  GDRPC_RETURN_IF_ERROR(load.Run(4 * connections, bench.duration / 10).status());
  const Clock::time_point start = Clock::now();
  GDRPC_ASSIGN_OR_RETURN(const uint64_t calls, load.Run(connections, bench.duration));
  const double calls_per_s = static_cast<double>(calls) / Seconds(Clock::now() - start).count();
  GDRPC_ASSIGN_OR_RETURN(Json server, Ask(channels[0], kStatsMethod));
  return Json{{"path", load.path()},
              {"connections", bench.node.runtime->stats().connections},
              {"calls", calls},
              {"calls_per_s", calls_per_s},
              {"us_per_call", 1e6 / calls_per_s},
              {"server_resident_bytes", server["resident_bytes"]},
              {"server_loops_used", server["echo_threads"]}};
}

Result<Json> MeasureMemory(const Bench& bench, uint64_t calls) {
  GDRPC_ASSIGN_OR_RETURN(const std::vector<Channel> channels, Connect(bench, 1));
  SmallLoad load(channels, bench.depth);
  Json figures;
  for (const std::string when : {"before", "after"}) {
    GDRPC_ASSIGN_OR_RETURN(figures["calls"], load.Run(when == "before" ? calls / 10 : calls));
    GDRPC_ASSIGN_OR_RETURN(Json server, Ask(channels[0], kStatsMethod));
    figures["server_bytes_" + when] = server["resident_bytes"];
    figures["client_bytes_" + when] = ResidentBytes();
  }
  figures["path"] = load.path();
  return figures;
}

}  // namespace gdrpc::bench
