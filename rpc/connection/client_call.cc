#include <algorithm>

#include <gdrpc/butil/error.h>
#include <gdrpc/butil/text.h>
#include <gdrpc/rpc/connection/client_call.h>

namespace gdrpc {

Status MethodName::Assign(std::string_view name) {
  if (!empty() && name == full()) return {};
  clear();
  if (name.starts_with('/')) name.remove_prefix(1);  // As gRPC writes it.
  const size_t slash = name.rfind('/');
  if (slash == std::string_view::npos || slash == 0 || slash + 1 == name.size()) {
    return Error(Code::kInvalidArgument,
                 "{} is not a method name: write it like package.Service/Method", Quote(name));
  }
  if (name.size() > kMaxSize) {
    return Error(Code::kInvalidArgument, "the method name {} is longer than {} bytes",
                 Quote(name, 40), kMaxSize);
  }
  std::copy(name.begin(), name.end(), text_.begin());
  size_ = name.size();
  slash_ = slash;
  return {};
}

ClientCall::ClientCall()
    : timer_([this] {
        holder->EndEarly(*this, Error(Code::kDeadlineExceeded, "{} timed out after {} while {}",
                                      method.empty() ? "connecting" : method.full(),
                                      FormatDuration(timeout), holder->DescribeWait(*this)));
      }) {}

void ClientCall::Begin(Scheduler& loop) {
  loop_ = &loop;
  loop.AddInterest();
  phase = Phase::kQueued;
  KeepForStream();
  if (deadline != TimePoint::max()) timer_.Start(loop, deadline);
}

void ClientCall::KeepForStream() {
  if (request.fence == nullptr) return;
  request.fence->KeepPooled(request.attachment);
  if (destination) request.fence->KeepPooled(*destination);
}

void ClientCall::End(Status outcome) {
  if (loop_ == nullptr) KeepForStream();  // It never began.
  if (loop_ != nullptr) std::exchange(loop_, nullptr)->DropInterest();
  timer_.Stop();
  holder = nullptr;
  request.message.clear();
  request.attachment.clear();
  request.fence.reset();
  destination.reset();
  attachment_to_land.reset();
  status = std::move(outcome);
  if (!status.ok()) {
    response.clear();
    response_attachment.clear();
  }
  OnEnded();
}

}  // namespace gdrpc
