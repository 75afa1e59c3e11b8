#include <algorithm>

#include <gdrpc/butil/error.h>
#include <gdrpc/butil/text.h>
#include <gdrpc/rpc/connection/client_call.h>

namespace gdrpc {

Status MethodName::Parse(std::string_view name) {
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

Status ClientCall::RecordFence(const Environment& environment, StreamHandle stream) {
  GDRPC_ASSIGN_OR_RETURN(request.fence, Fence::Record(environment, stream));
  request.fence->KeepPooled(request.attachment);
  if (destination) request.fence->KeepPooled(*destination);
  return {};
}

void ClientCall::End(Status outcome) {
  Leave();
  response_in_frame.reset();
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
