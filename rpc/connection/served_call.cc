#include <exception>

#include <glog/logging.h>

#include <gdrpc/butil/error.h>
#include <gdrpc/rpc/connection/served_call.h>
#include <gdrpc/rpc/connection/server_connection.h>

namespace gdrpc {
namespace {

template <typename F>
Status Guarded(const Method& method, F user_code) {
  try {
    return user_code();
  } catch (const std::exception& error) {
    return Error(Code::kInternal, "{} threw an exception: {}", method.full_name, error.what());
  } catch (...) {
    return Error(Code::kInternal, "{} threw an exception", method.full_name);
  }
}

Status CallerLeft() { return {Code::kCancelled, "the caller left before the handler ran"}; }

}  // namespace

ServedCall::ServedCall(std::shared_ptr<const ServerSession> session, const Method& method,
                       uint64_t id, uint32_t flags, TimePoint deadline)
    : session(std::move(session)),
      method(method),
      id(id),
      flags(flags),
      deadline(deadline),
      timer([this] { connection->OnTimer(*this); }) {}

bool ServedCall::Hand(Executor& workers) {
  errand_ = phase == Phase::kPlacing ? Errand::kRunPlace : Errand::kRunHandler;
  AddReference();
  if (method.options.on_loop) {
    Run();
    return true;
  }
  if (workers.PostTask(this)) return true;
  DropReference();
  return false;
}

void ServedCall::Run() {
  if (errand_ == Errand::kRunPlace) return RunPlace();
  if (errand_ == Errand::kRunHandler) return RunHandler();
  if (connection == nullptr) return Orphaned();
  if (errand_ == Errand::kPlaced) {
    connection->OnPlaced(*this);
  } else {
    connection->OnReplied(*this);
  }
  DropReference();
}

// After the user's code has answered, the call may be gone, so these two then leave it alone.

void ServedCall::RunPlace() {
  Placement placement(this);
  if (left_.load(std::memory_order_acquire)) return placement.Reject(CallerLeft());
  const Method& called = method;
  const Status status = Guarded(called, [&] {
    called.place(std::move(placement));
    return Status();
  });
  LOG_IF(ERROR, !status.ok()) << status.message();
}

void ServedCall::RunHandler() {
  ServerCall call(this);
  if (left_.load(std::memory_order_acquire)) {
    ReportFailure(CallerLeft());
    return call.Reply(CallerLeft());
  }
  on_failure = nullptr;
  Status status = Guarded(method, [&] { return method.handler(call); });
  if (call.valid()) call.Reply(std::move(status));
}

void ServedCall::Placed() {
  if (answer.ok() && destination) answer = CheckWritable(*destination);
  const IOBuf none;
  GiveBack(Errand::kPlaced, destination ? *destination : none);
}

void ServedCall::Replied() {
  request.clear();
  if (answer.ok() && reply.message.has_device_memory()) {
    answer = {Code::kInternal, "the response message is in device memory: make it an attachment"};
  }
  GiveBack(Errand::kReplied, reply.attachment);
}

// `memory` is what the answer asks the library to read or write.
void ServedCall::GiveBack(Errand errand, const IOBuf& memory) {
  if (std::exchange(watching_, false)) {
    std::function<void()> unused;
    const std::lock_guard lock(mutex_);
    unused.swap(on_left_);
  }
  if (answer.ok()) answer = CheckStillRegistered(memory);
  // Whatever the answer, the handler's kernels may still read the request and write the reply.
  if (stream && !(memory.empty() && request_attachment.empty())) {
    Result<std::shared_ptr<Fence>> fence = Fence::Record(session->environment, *stream);
    if (answer.ok()) answer = fence.status();
    if (fence.ok()) {
      reply.fence = *std::move(fence);
      reply.fence->KeepPooled(memory);
      reply.fence->KeepPooled(request_attachment);
    }
  }
  stream.reset();
  request_attachment.clear();
  errand_ = errand;
  // The loop may free the call, and with it the session, before the post returns.
  const std::shared_ptr<Scheduler>& loop = session->environment.loop;
  const bool posted =
      loop->IsCurrent() ? loop->PostTask(this) : std::shared_ptr(loop)->PostTask(this);
  if (!posted) Orphaned();
}

void ServedCall::Orphaned() {
  ReportFailure(abandoned.ok() ? Status(Code::kStopping, "the server has stopped") : abandoned);
  DropReference();
}

void ServedCall::ReportFailure(const Status& why) {
  destination.reset();
  request_attachment.clear();
  if (on_failure) std::exchange(on_failure, nullptr)(why);
}

bool ServedCall::caller_left() const {
  return left_.load(std::memory_order_acquire) || Clock::now() >= deadline;
}

void ServedCall::OnCallerLeft(std::function<void()> notify) {
  {
    const std::lock_guard lock(mutex_);
    if (!left_.load(std::memory_order_relaxed)) {
      watching_ = true;
      on_left_.swap(notify);
      return;
    }
  }
  if (notify) notify();
}

void ServedCall::MarkCallerLeft() {
  const std::lock_guard lock(mutex_);
  left_.store(true, std::memory_order_release);
  if (on_left_) std::exchange(on_left_, nullptr)();
}

}  // namespace gdrpc
