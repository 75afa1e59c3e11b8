#include <random>

#include <gdrpc/example/random_bytes.h>
#include <gdrpc/example/weight_sync/progress_bar.h>
#include <gdrpc/example/weight_sync/sender.h>

namespace gdrpc::weights {
namespace {

using Clock = std::chrono::steady_clock;

// Stands in for a training step. Returns the request that goes with each tensor.
Result<std::vector<PushRequest>> Train(const Model& model, uint64_t update, uint64_t seed) {
  std::mt19937_64 seeds(seed);
  std::vector<PushRequest> requests(model.tensors().size());
  for (size_t i = 0; i < requests.size(); ++i) {
    GDRPC_ASSIGN_OR_RETURN(IOBuf bytes, model.Bytes(i));
    GDRPC_RETURN_IF_ERROR(FillRandom(seeds(), &bytes));
    GDRPC_ASSIGN_OR_RETURN(const uint64_t checksum, model.Checksum(i));
    requests[i].set_update(update);
    requests[i].set_name(model.tensors()[i].name);
    requests[i].set_checksum(checksum);
  }
  return requests;
}

Status PushAll(const Model& model, const std::vector<PushRequest>& requests, size_t in_flight,
               NextHop& first) {
  GDRPC_ASSIGN_OR_RETURN(CompletionQueue queue, CompletionQueue::Create());
  // After a failure, destroying these ends the calls that are still in flight.
  std::vector<Controller> calls(requests.size());
  ProgressBar bar(TotalSize(model.tensors()));
  size_t next = 0;
  for (size_t ended = 0; ended < calls.size(); ++ended) {
    for (; next < calls.size() && next < ended + in_flight; ++next) {
      Controller& call = calls[next];
      GDRPC_ASSIGN_OR_RETURN(call.request_attachment(), model.Bytes(next));
      model.stream().Precede(call);
      first.channel.Call(kPushMethod, call, requests[next], nullptr, queue, &call);
    }
    const Completion completion = *queue.Next();
    GDRPC_RETURN_IF_ERROR(first.Blame(completion.status));
    const auto* call = static_cast<const Controller*>(completion.tag);
    first.CountPush(*call, model.tensors()[call - calls.data()].size);
    bar.Show(first.sent_bytes);
  }
  return {};
}

}  // namespace

Result<SendResult> RunSender(const Node& node, const SendPlan& plan,
                             const std::vector<std::string>& chain) {
  GDRPC_ASSIGN_OR_RETURN(Channel channel, node.Connect(chain.front()));
  NextHop first{chain.front(), std::move(channel)};
  GDRPC_ASSIGN_OR_RETURN(const Model model, Model::Allocate(node, plan.tensors));

  std::random_device entropy;
  const uint64_t update = std::uniform_int_distribution<uint64_t>()(entropy);
  BeginRequest begin;
  begin.set_update(update);
  begin.mutable_chain()->Add(chain.begin() + 1, chain.end());
  BeginResponse begun;
  Controller call;
  GDRPC_RETURN_IF_ERROR(first.Blame(first.channel.Call(kBeginMethod, call, begin, &begun)));

  SendResult result{.version = begun.version() + 1};
  // Versions differ, so that what a receiver already holds cannot pass its check.
  GDRPC_ASSIGN_OR_RETURN(const std::vector<PushRequest> pushes,
                         Train(model, update, std::mt19937_64(plan.seed)() + result.version));

  const Clock::time_point start = Clock::now();
  // A push ends only when the last receiver has the tensor, so a longer chain needs more of them.
  GDRPC_RETURN_IF_ERROR(PushAll(model, pushes, plan.depth * chain.size(), first));
  CommitRequest commit;
  commit.set_update(update);
  commit.set_version(result.version);
  CommitResponse committed;
  GDRPC_RETURN_IF_ERROR(first.Blame(first.channel.Call(kCommitMethod, call, commit, &committed)));
  result.elapsed = Clock::now() - start;

  result.hops = {first.Summary()};
  result.hops.insert(result.hops.end(), committed.relays().begin(), committed.relays().end());
  return result;
}

}  // namespace gdrpc::weights
