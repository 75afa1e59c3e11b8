#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include <fmt/core.h>

#include <gdrpc/example/command_line.h>
#include <gdrpc/example/peer_process.h>
#include <gdrpc/example/weight_sync/protocol.h>
#include <gdrpc/example/weight_sync/receiver.h>

namespace gdrpc::weights {
namespace {

// A call to the next receiver, which ends when the call that it serves does.
std::shared_ptr<Controller> RelayFor(ServerCall& call) {
  // Shared, since the caller may leave just as the handler returns.
  auto relay = std::make_shared<Controller>();
  relay->set_timeout(call.deadline() - std::chrono::steady_clock::now());
  call.OnCallerLeft([relay] { relay->Cancel(); });
  return relay;
}

// Thread-safe. Its handlers block while they relay, so they run on the server's workers.
class Receiver {
 public:
  Receiver(const Node& node, const Model& model) : node_(node), model_(model) {
    for (const Tensor& tensor : model.tensors()) indexes_.emplace(tensor.name, indexes_.size());
  }

  Status Begin(ServerCall& call, const BeginRequest& request, BeginResponse* response) {
    const auto update = std::make_shared<Update>(Update{request.update()});
    update->tensors.resize(indexes_.size(), State::kAwaited);
    if (!request.chain().empty()) {
      GDRPC_ASSIGN_OR_RETURN(Channel channel, node_.Connect(request.chain(0)));
      update->next = NextHop{request.chain(0), std::move(channel)};
    }
    GDRPC_ASSIGN_OR_RETURN(const uint64_t version, Adopt(update, call));
    if (update->next) {
      BeginRequest onward = request;
      onward.mutable_chain()->DeleteSubrange(0, 1);
      GDRPC_RETURN_IF_ERROR(update->next->Blame(
          update->next->channel.Call(kBeginMethod, *RelayFor(call), onward, response)));
    }
    response->set_version(std::max(response->version(), version));
    return {};
  }

  // Runs before any byte of the tensor moves, and points it at the model's own memory.
  void Place(Placement placement, const PushRequest& request) {
    const Result<size_t> index = Claim(request, placement.attachment_size());
    if (!index.ok()) return placement.Reject(index.status());
    // Released when the transfer has failed, or else when the handler is done with the tensor.
    Result<IOBuf> destination = model_.Bytes(*index, [this] {
      const std::lock_guard lock(mutex_);
      if (--tensors_in_use_ == 0) idle_.notify_all();
    });
    if (!destination.ok()) return placement.Reject(destination.status());
    model_.stream().Precede(placement);
    placement.Accept(*std::move(destination));
  }

  // The tensor has landed. Other tensors arrive while this one is sent on.
  Status Push(ServerCall& call, const PushRequest& request, PushResponse*) {
    GDRPC_ASSIGN_OR_RETURN(const std::shared_ptr<Update> update, Current(request.update()));
    GDRPC_ASSIGN_OR_RETURN(const size_t index, IndexOf(request.name()));
    std::shared_ptr<Controller> relay;
    if (update->next) {
      relay = RelayFor(call);
      relay->request_attachment() = call.request_attachment();  // Shared, not copied.
      GDRPC_RETURN_IF_ERROR(
          update->next->Blame(update->next->channel.Call(kPushMethod, *relay, request, nullptr)));
    }
    const std::lock_guard lock(mutex_);
    if (relay) update->next->CountPush(*relay, model_.tensors()[index].size);
    update->tensors[index] = State::kLanded;
    return {};
  }

  Status Check(ServerCall& call, const CheckRequest& request, CheckResponse*) {
    GDRPC_ASSIGN_OR_RETURN(const std::shared_ptr<Update> update, Current(request.update()));
    GDRPC_ASSIGN_OR_RETURN(const size_t index, IndexOf(request.name()));
    if (const std::lock_guard lock(mutex_); update->tensors[index] < State::kLanded) {
      return {Code::kBadRequest, request.name() + " has not landed"};
    }
    GDRPC_ASSIGN_OR_RETURN(const uint64_t checksum, model_.Checksum(index));
    if (checksum != request.checksum()) {
      return {Code::kBadRequest, fmt::format("{} is corrupt: its checksum is {:016x}, not {:016x}",
                                             request.name(), checksum, request.checksum())};
    }
    if (update->next) {
      GDRPC_RETURN_IF_ERROR(update->next->Blame(
          update->next->channel.Call(kCheckMethod, *RelayFor(call), request, nullptr)));
    }
    const std::lock_guard lock(mutex_);
    update->tensors[index] = State::kChecked;
    return {};
  }

  // Each receiver vouches for itself on the way down the chain and commits on the way back, so none
  // commits before all have vouched.
  Status Commit(ServerCall& call, const CommitRequest& request, CommitResponse* response) {
    GDRPC_ASSIGN_OR_RETURN(const std::shared_ptr<Update> update, Current(request.update()));
    GDRPC_RETURN_IF_ERROR(CheckComplete(*update, request.version()));
    CommitResponse rest;
    if (update->next) {
      GDRPC_RETURN_IF_ERROR(update->next->Blame(
          update->next->channel.Call(kCommitMethod, *RelayFor(call), request, &rest)));
      *response->add_relays() = update->next->Summary();
      response->MergeFrom(rest);
    }
    const std::lock_guard lock(mutex_);
    if (update_ != update) return Superseded();
    update_ = nullptr;
    version_ = request.version();
    PrintLine(fmt::format("committed version {}: {} tensors", version_, indexes_.size()));
    return {};
  }

 private:
  enum class State { kAwaited, kClaimed, kLanded, kChecked };

  struct Update {
    uint64_t id = 0;
    std::vector<State> tensors;   // Guarded by mutex_,
    std::optional<NextHop> next;  // as are this one's counts until all tensors are checked.
  };

  static Status Superseded() {
    return {Code::kBadRequest, "this update is over, or another sender has begun a newer one"};
  }

  // Makes `update` the only one that may write, and returns the last version committed.
  Result<uint64_t> Adopt(const std::shared_ptr<Update>& update, const ServerCall& call) {
    std::unique_lock lock(mutex_);
    if (update_ != nullptr && update_->id == update->id) {
      return Status(Code::kBadRequest, "it is in the chain twice");
    }
    update_ = nullptr;
    // An abandoned update's tensors may still be landing, or on their way to the next receiver.
    if (!idle_.wait_until(lock, call.deadline(), [this] { return tensors_in_use_ == 0; })) {
      return Status(Code::kDeadlineExceeded, "an earlier update is still writing to the model");
    }
    update_ = update;
    return version_;
  }

  Result<std::shared_ptr<Update>> Current(uint64_t id) {
    const std::lock_guard lock(mutex_);
    if (update_ == nullptr || update_->id != id) return Superseded();
    return update_;
  }

  Result<size_t> IndexOf(const std::string& name) const {
    if (const auto found = indexes_.find(name); found != indexes_.end()) return found->second;
    return Status(Code::kBadRequest, fmt::format("the model has no tensor named '{}'", name));
  }

  // An update writes each tensor once, so one that has been checked stays so.
  Result<size_t> Claim(const PushRequest& request, size_t size) {
    GDRPC_ASSIGN_OR_RETURN(const size_t index, IndexOf(request.name()));
    if (const size_t own = model_.tensors()[index].size; size != own) {
      return Status(Code::kSizeMismatch,
                    fmt::format("{} has {} bytes here, but {} were offered; give both sides the "
                                "same --scale",
                                request.name(), own, size));
    }
    const std::lock_guard lock(mutex_);
    if (update_ == nullptr || update_->id != request.update()) return Superseded();
    if (update_->tensors[index] != State::kAwaited) {
      return Status(Code::kBadRequest, request.name() + " was pushed twice");
    }
    update_->tensors[index] = State::kClaimed;
    ++tensors_in_use_;
    return index;
  }

  Status CheckComplete(const Update& update, uint64_t version) {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < update.tensors.size(); ++i) {
      if (update.tensors[i] == State::kChecked) continue;
      return {Code::kBadRequest,
              fmt::format("cannot commit version {}: {} {}", version, model_.tensors()[i].name,
                          update.tensors[i] == State::kAwaited ? "is missing"
                                                               : "has not passed its check")};
    }
    return {};
  }

  const Node& node_;
  const Model& model_;
  std::map<std::string, size_t> indexes_;

  std::mutex mutex_;
  std::condition_variable idle_;
  std::shared_ptr<Update> update_;
  size_t tensors_in_use_ = 0;
  uint64_t version_ = 0;  // The model holds it whole only until the next update's first push.
};

}  // namespace

Status RunReceiver(const Node& node, const std::vector<Tensor>& tensors, std::string_view address,
                   const StopSignals& signals) {
  GDRPC_ASSIGN_OR_RETURN(const Model model, Model::Allocate(node, tensors));
  Receiver receiver(node, model);
  Server server(*node.runtime, node.server_options());
  server.Handle<BeginRequest, BeginResponse>(kBeginMethod,
                                             std::bind_front(&Receiver::Begin, &receiver));
  server.Handle<PushRequest, PushResponse>(kPushMethod, std::bind_front(&Receiver::Push, &receiver),
                                           std::bind_front(&Receiver::Place, &receiver));
  server.Handle<CheckRequest, CheckResponse>(kCheckMethod,
                                             std::bind_front(&Receiver::Check, &receiver));
  server.Handle<CommitRequest, CommitResponse>(kCommitMethod,
                                               std::bind_front(&Receiver::Commit, &receiver));
  return ServeUntilStopped(server, address, signals);
}

}  // namespace gdrpc::weights
