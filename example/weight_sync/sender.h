#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <gdrpc/example/node.h>
#include <gdrpc/example/weight_sync/model.h>
#include <gdrpc/example/weight_sync/protocol.h>

namespace gdrpc::weights {

struct SendPlan {
  std::vector<Tensor> tensors;
  uint64_t seed = 0;
  size_t depth = 0;     // Tensors in flight, for each receiver.
  bool warmup = false;  // One more update comes first, and does not count.
  size_t rounds = 1;
};

struct SendResult {
  // Of all rounds: until every receiver has every tensor, and from then until the commit's reply.
  std::chrono::duration<double> transfer_time{};
  std::chrono::duration<double> check_time{};
  // Of the last round.
  uint64_t version = 0;
  std::vector<Hop> hops;  // The sender's own, then the relays.
};

// In each round, makes up new weights, pushes them to the first receiver of `chain`, which relays
// them to the rest, has them checked, and commits them as the next version.
Result<SendResult> RunSender(const Node& node, const SendPlan& plan,
                             const std::vector<std::string>& chain);

}  // namespace gdrpc::weights
