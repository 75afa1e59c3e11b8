#include <exception>

#include <glog/logging.h>

#include <gdrpc/rpc/core/channel_core.h>
#include <gdrpc/rpc/core/controller_state.h>

namespace gdrpc {
namespace {

Status Busy() {
  return {Code::kInvalidArgument, "the Controller already has a call in flight: use one for each"};
}
Status Cancelled() { return {Code::kCancelled, "the call was cancelled"}; }

}  // namespace

bool ControllerState::Claim(const ChannelPtr& channel, ResponseSlot slot, bool blocking) {
  const std::lock_guard lock(mutex_);
  if (stage_ == Stage::kInFlight) return false;
  if (stage_ == Stage::kEnded) cancelled_.store(settling_, std::memory_order_relaxed);
  blocking_ = blocking;
  if (blocking) {
    ended_.Reset();
  } else {
    callbacks_due_.fetch_add(1, std::memory_order_relaxed);
    AddReference();
  }
  stage_ = Stage::kInFlight;
  ++generation_;
  channel_ = channel;
  slot_ = slot;
  return true;
}

void ControllerState::ClearOutcome() {
  response_attachment.clear();
  handler_may_have_run = false;
  has_connection = false;
  sent = {};
  received = {};
}

Status ControllerState::Prepare(ChannelCore& channel, std::optional<std::string_view> method_name,
                                const RequestView& request_view) {
  // First, since the request may be a view of the last call's results.
  Status serialized = request_view.AppendTo(&request.message);
  ClearOutcome();
  GDRPC_RETURN_IF_ERROR(channel.status());
  timeout = timeout_setting.value_or(channel.environment().options().timeout);
  deadline = After(Clock::now(), std::max(timeout, Duration()));
  if (!method_name) {
    method.clear();
    return {};
  }
  GDRPC_RETURN_IF_ERROR(method.Assign(*method_name));
  if (!serialized.ok()) return serialized;
  GDRPC_RETURN_IF_ERROR(CheckStillRegistered(request.attachment));
  if (destination) {
    GDRPC_RETURN_IF_ERROR(CheckWritable(*destination));
    GDRPC_RETURN_IF_ERROR(CheckStillRegistered(*destination));
  }
  if (timeout <= Duration()) return {Code::kDeadlineExceeded, "the call's timeout is not above 0"};
  if (stream && (destination || !request.attachment.empty())) {
    GDRPC_ASSIGN_OR_RETURN(request.fence, Fence::Record(channel.environment(), *stream));
  }
  return {};
}

Status ControllerState::CallAndWait(const ChannelPtr& channel,
                                    std::optional<std::string_view> method_name,
                                    const RequestView& request_view, ResponseSlot slot) {
  if (!Claim(channel, slot, true)) return Busy();
  refusal_ = Prepare(*channel, method_name, request_view);
  if (refusal_.ok() && Scheduler::AnyIsCurrent()) {
    refusal_ = {Code::kInvalidArgument,
                "a blocking call cannot be made on an event loop, as from a callback or an on_loop "
                "handler: pass a callback"};
  }
  if (!refusal_.ok()) {
    End(refusal_);
  } else if (!channel->loop()->Drive(this, ended_)) {
    End(RuntimeGone());
  }
  // A large response is better parsed here than on the loop.
  if (status.ok()) status = slot.Fill(std::move(response));
  if (!status.ok()) response_attachment.clear();
  return status;
}

void ControllerState::CallThen(const ChannelPtr& channel, std::string_view method_name,
                               const RequestView& request_view, ResponseSlot slot,
                               Channel::Callback done) {
  if (!Claim(channel, slot, false)) return done ? done(Busy()) : void();
  done_ = std::move(done);
  refusal_ = Prepare(*channel, method_name, request_view);
  EventLoop* loop = channel->loop();
  // The call may end, and its callback drop the channel, before the post returns.
  const ChannelPtr keep = loop != nullptr && loop->IsCurrent() ? nullptr : channel;
  if (loop == nullptr || !loop->PostTask(this)) End(refusal_.ok() ? RuntimeGone() : refusal_);
}

Channel::Callback ControllerState::PushTo(const CompletionQueue& queue, void* tag) {
  return [queue, tag](const Status& status) { queue.Push({tag, status}); };
}

void ControllerState::Run() {
  if (!refusal_.ok()) return End(refusal_);
  if (cancelled_.load()) return End(Cancelled());
  began_ = true;
  Begin(*channel_->loop());
  channel_->Start(*this);
}

void ControllerState::OnEnded() {
  ChannelPtr channel;
  Channel::Callback done;
  Status outcome;
  const bool blocking = blocking_;
  {
    const std::lock_guard lock(mutex_);
    if (!blocking) {
      if (status.ok()) status = slot_.Fill(std::move(response));
      if (!status.ok()) response_attachment.clear();
      outcome = status;
      done.swap(done_);
    }
    channel.swap(channel_);
    began_ = false;
    stage_ = Stage::kEnded;
  }
  // A blocking caller's own reference lasts until here, so its thread is the one to recycle this.
  if (blocking) return ended_.Open();
  RunCallback(done, outcome);
  DropReference();
}

void ControllerState::RunCallback(const Channel::Callback& done, const Status& outcome) {
  const ControllerState* outer = std::exchange(in_callback_of_, this);
  try {
    if (done) done(outcome);
  } catch (const std::exception& error) {
    LOG(ERROR) << "gdrpc: a call's callback threw an exception: " << error.what();
  } catch (...) {
    LOG(ERROR) << "gdrpc: a call's callback threw an exception";
  }
  in_callback_of_ = outer;
  if (callbacks_due_.fetch_sub(1) == 1) callbacks_due_.notify_all();
}

void ControllerState::Cancel() {
  ChannelPtr channel;
  uint64_t generation = 0;
  {
    const std::lock_guard lock(mutex_);
    if (stage_ == Stage::kEnded || cancelled_.exchange(true) || stage_ == Stage::kUnused) return;
    channel = channel_;
    generation = generation_;
    AddReference();
  }
  const std::shared_ptr<ControllerState> self(this, [](ControllerState* s) { s->DropReference(); });
  if (channel->loop() == nullptr) return;
  channel->loop()->Post([self, generation] { self->CancelOnLoop(generation); });
}

void ControllerState::CancelOnLoop(uint64_t generation) {
  {
    const std::lock_guard lock(mutex_);
    if (generation != generation_ || stage_ != Stage::kInFlight || !began_) return;
  }
  // The call has begun on this loop, so nothing else can end it meanwhile. One that has not begun
  // will see the flag.
  holder->EndEarly(*this, Cancelled());
}

// Ends a call in flight, leaving its response alone, and waits for its callback to return. False if
// a call is still in flight, because this thread cannot wait.
bool ControllerState::Settle() {
  if (callbacks_due_.load(std::memory_order_acquire) == 0) return true;
  const bool can_wait = !Scheduler::AnyIsCurrent() && in_callback_of_ != this;
  {
    const std::lock_guard lock(mutex_);
    if (!can_wait && stage_ != Stage::kInFlight) return true;
    settling_ = can_wait;
    slot_ = {};
  }
  Cancel();
  if (!can_wait) return false;
  while (const int due = callbacks_due_.load()) callbacks_due_.wait(due);
  const std::lock_guard lock(mutex_);
  settling_ = false;
  return true;
}

void ControllerState::Reset() {
  if (!Settle()) return;
  ClearOutcome();
  status = {};
  request = {};
  destination.reset();
  on_progress = nullptr;
  timeout_setting.reset();
  stream.reset();
  const std::lock_guard lock(mutex_);
  stage_ = Stage::kUnused;
  cancelled_.store(false, std::memory_order_relaxed);
}

void ControllerState::Disown() {
  // The loop may be the last to let go, but the user expects the buffers to be released now.
  if (Settle()) {
    response_attachment.clear();
    request.attachment.clear();
    destination.reset();
  }
  DropReference();
}

}  // namespace gdrpc
