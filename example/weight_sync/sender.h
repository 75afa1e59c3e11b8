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
  size_t depth = 0;  // Tensors in flight, for each receiver.
};

struct SendResult {
  uint64_t version = 0;
  std::chrono::duration<double> elapsed{};  // From the first push until the commit has returned.
  std::vector<Hop> hops;                    // The sender's own, then the relays.
};

// Makes up new weights, pushes them to the first receiver of `chain`, which relays them to the
// rest, and commits them as the next version.
Result<SendResult> RunSender(const Node& node, const SendPlan& plan,
                             const std::vector<std::string>& chain);

}  // namespace gdrpc::weights
