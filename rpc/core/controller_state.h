#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include <gdrpc/butil/latch.h>
#include <gdrpc/rpc/channel.h>
#include <gdrpc/rpc/connection/client_call.h>
#include <gdrpc/rpc/connection/recycled.h>

namespace gdrpc {

// What stands behind a Controller: it carries a call from the user's thread to the loop, and its
// outcome back. The Controller holds one reference, and so does each task in flight.
class ControllerState final : public ClientCall, public Task, public Recycled<ControllerState> {
 public:
  using ChannelPtr = std::shared_ptr<ChannelCore>;

  std::optional<Duration> timeout_setting;
  std::optional<StreamHandle> stream;

  // With no method, the call only waits for a connection.
  Status CallAndWait(const ChannelPtr& channel, std::optional<std::string_view> method_name,
                     const RequestView& request_view, ResponseSlot slot);
  void CallThen(const ChannelPtr& channel, std::string_view method_name,
                const RequestView& request_view, ResponseSlot slot, Channel::Callback done);
  static Channel::Callback PushTo(const CompletionQueue& queue, void* tag);

  // Thread-safe.
  void Cancel();
  // As in Controller.
  void Reset();
  // The Controller is going away.
  void Disown();

 private:
  enum class Stage { kUnused, kInFlight, kEnded };

  bool Claim(const ChannelPtr& channel, ResponseSlot slot, bool blocking);
  Status Prepare(ChannelCore& channel, std::optional<std::string_view> method_name,
                 const RequestView& request_view);
  void Run() override;
  void OnEnded() override;
  void CancelOnLoop(uint64_t generation);
  void RunCallback(const Channel::Callback& done, const Status& outcome);
  bool Settle();
  void ClearOutcome();

  // Set before the call is posted.
  Status refusal_;
  Channel::Callback done_;
  bool blocking_ = false;
  Latch ended_;

  std::mutex mutex_;
  Stage stage_ = Stage::kUnused;
  uint64_t generation_ = 0;
  ChannelPtr channel_;  // While in flight.
  ResponseSlot slot_;
  bool began_ = false;     // Only the call's loop sets it.
  bool settling_ = false;  // A call that a callback starts now is cancelled too.
  std::atomic<bool> cancelled_{false};
  std::atomic<int> callbacks_due_{0};  // Counts from a call's start until its callback returns.

  static inline thread_local const ControllerState* in_callback_of_ = nullptr;
};

}  // namespace gdrpc
