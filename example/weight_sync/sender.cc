#include <functional>
#include <optional>
#include <random>

#include <gdrpc/example/random_bytes.h>
#include <gdrpc/example/weight_sync/progress_bar.h>
#include <gdrpc/example/weight_sync/sender.h>

namespace gdrpc::weights {
namespace {

using Clock = std::chrono::steady_clock;

// Makes one update after another.
class Sender {
 public:
  Sender(const SendPlan& plan, const Model& model, const std::vector<std::string>& chain,
         const Channel& channel)
      : plan_(plan), model_(model), chain_(chain), channel_(channel) {}

  // Adds to `result`.
  Status Update(SendResult* result) {
    std::random_device entropy;
    update_ = std::uniform_int_distribution<uint64_t>()(entropy);
    first_ = NextHop{chain_.front(), channel_};
    GDRPC_ASSIGN_OR_RETURN(result->version, Begin());
    // Versions differ, so that what a receiver already holds cannot pass its check.
    GDRPC_RETURN_IF_ERROR(Train(std::mt19937_64(plan_.seed)() + result->version));

    const Clock::time_point start = Clock::now();
    GDRPC_RETURN_IF_ERROR(PushAll());
    const Clock::time_point landed = Clock::now();
    GDRPC_RETURN_IF_ERROR(CheckAll());
    GDRPC_ASSIGN_OR_RETURN(result->hops, Commit(result->version));
    result->transfer_time += landed - start;
    result->check_time += Clock::now() - landed;
    return {};
  }

 private:
  using StartCall = std::function<Status(size_t tensor, Controller&, const CompletionQueue&)>;
  using CallEnded = std::function<void(size_t tensor, const Controller&)>;

  // Returns the new version.
  Result<uint64_t> Begin() {
    BeginRequest request;
    request.set_update(update_);
    request.mutable_chain()->Add(chain_.begin() + 1, chain_.end());
    BeginResponse response;
    Controller call;
    GDRPC_RETURN_IF_ERROR(first_->Blame(channel_.Call(kBeginMethod, call, request, &response)));
    return response.version() + 1;
  }

  // Stands in for a training step.
  Status Train(uint64_t seed) {
    std::mt19937_64 seeds(seed);
    checksums_.resize(plan_.tensors.size());
    for (size_t i = 0; i < checksums_.size(); ++i) {
      GDRPC_ASSIGN_OR_RETURN(IOBuf bytes, model_.Bytes(i));
      GDRPC_RETURN_IF_ERROR(FillRandom(seeds(), &bytes));
      GDRPC_ASSIGN_OR_RETURN(checksums_[i], model_.Checksum(i));
    }
    return {};
  }

  Status PushAll() {
    ProgressBar bar(TotalSize(plan_.tensors));
    const auto push = [&](size_t tensor, Controller& call, const CompletionQueue& queue) -> Status {
      PushRequest request;
      request.set_update(update_);
      request.set_name(plan_.tensors[tensor].name);
      GDRPC_ASSIGN_OR_RETURN(call.request_attachment(), model_.Bytes(tensor));
      model_.stream().Precede(call);
      channel_.Call(kPushMethod, call, request, nullptr, queue, &call);
      return {};
    };
    return CallForEachTensor(push, [&](size_t tensor, const Controller& call) {
      first_->CountPush(call, plan_.tensors[tensor].size);
      bar.Show(first_->sent_bytes);
    });
  }

  Status CheckAll() {
    const auto check = [&](size_t tensor, Controller& call, const CompletionQueue& queue) {
      CheckRequest request;
      request.set_update(update_);
      request.set_name(plan_.tensors[tensor].name);
      request.set_checksum(checksums_[tensor]);
      channel_.Call(kCheckMethod, call, request, nullptr, queue, &call);
      return Status();
    };
    return CallForEachTensor(check, [](size_t, const Controller&) {});
  }

  Result<std::vector<Hop>> Commit(uint64_t version) {
    CommitRequest request;
    request.set_update(update_);
    request.set_version(version);
    CommitResponse response;
    Controller call;
    GDRPC_RETURN_IF_ERROR(first_->Blame(channel_.Call(kCommitMethod, call, request, &response)));
    std::vector<Hop> hops = {first_->Summary()};
    hops.insert(hops.end(), response.relays().begin(), response.relays().end());
    return hops;
  }

  // `start` makes the call, with its controller as the tag.
  Status CallForEachTensor(const StartCall& start, const CallEnded& on_success) {
    // A call ends only when the last receiver has answered, so a longer chain needs more of them.
    const size_t in_flight = plan_.depth * chain_.size();
    GDRPC_ASSIGN_OR_RETURN(CompletionQueue queue, CompletionQueue::Create());
    // After a failure, destroying these ends the calls that are still in flight.
    std::vector<Controller> calls(plan_.tensors.size());
    for (size_t next = 0, ended = 0; ended < calls.size(); ++ended) {
      for (; next < calls.size() && next < ended + in_flight; ++next) {
        GDRPC_RETURN_IF_ERROR(start(next, calls[next], queue));
      }
      const Completion completion = *queue.Next();
      GDRPC_RETURN_IF_ERROR(first_->Blame(completion.status));
      const auto* call = static_cast<const Controller*>(completion.tag);
      on_success(call - calls.data(), *call);
    }
    return {};
  }

  const SendPlan& plan_;
  const Model& model_;
  const std::vector<std::string>& chain_;
  const Channel& channel_;

  // Of the update in progress.
  uint64_t update_ = 0;
  std::optional<NextHop> first_;
  std::vector<uint64_t> checksums_;
};

}  // namespace

Result<SendResult> RunSender(const Node& node, const SendPlan& plan,
                             const std::vector<std::string>& chain) {
  GDRPC_ASSIGN_OR_RETURN(const Channel channel, node.Connect(chain.front()));
  GDRPC_ASSIGN_OR_RETURN(const Model model, Model::Allocate(node, plan.tensors));
  Sender sender(plan, model, chain, channel);
  if (SendResult untimed; plan.warmup) GDRPC_RETURN_IF_ERROR(sender.Update(&untimed));
  SendResult result;
  for (size_t round = 0; round < plan.rounds; ++round)
    GDRPC_RETURN_IF_ERROR(sender.Update(&result));
  return result;
}

}  // namespace gdrpc::weights
