#include <algorithm>

#include <gdrpc/butil/error.h>
#include <gdrpc/proto/link.pb.h>
#include <gdrpc/rdma/nic.h>
#include <gdrpc/rpc/link/greeter.h>
#include <gdrpc/rpc/link/socket.h>

namespace gdrpc {
namespace {

bool IsLinkCall(const CallFrame& call, std::string_view method) {
  return call.meta.service == kLinkService && call.meta.method == method;
}

}  // namespace

void Greeter::Finish(Result<Link> link, const Frame* first) {
  Cancel();
  done_(std::move(link), first);
}

void Greeter::OnTimer() { Finish(Status(Code::kDeadlineExceeded, "the handshake did not end")); }

void Greeter::OnTcpFrame(const Frame& frame) {
  CallFrame call;
  const bool is_call = frame.kind == FrameKind::kCall && ReadCallFrame(frame, call);
  if (step_ == Step::kNew) {
    if (!is_call || !Open(call)) Finish(TakeStockLink(), &frame);
  } else if (step_ == Step::kChoosing && IsControl(frame, ControlType::kCommit)) {
    Finish(TakeTcpLink());
  } else if (step_ == Step::kChoosing && is_call && IsLinkCall(call, kTryRdmaMethod)) {
    TryRdma(call);
  } else {
    Finish(Status(Code::kBadRequest, "the client sent a frame out of turn in the handshake"));
  }
}

bool Greeter::Open(const CallFrame& call) {
  wire::OpenRequest request;
  const auto& methods = request.bulk_methods();
  const uint64_t id = call.meta.correlation_id;
  if (!IsLinkCall(call, kOpenMethod) || !ParseFrameMessage(call, request) ||
      request.nonce() != id || request.min_version() > kLinkVersion ||
      request.max_version() < kLinkVersion ||
      std::find(methods.begin(), methods.end(), wire::BULK_METHOD_CHUNKS) == methods.end() ||
      !Meet(request.client()).ok()) {
    return false;
  }
  step_ = Step::kWorking;
  if (!offers_rdma_ || !request.wants_rdma()) {
    Offer(id, Status(Code::kPathUnavailable, "the transport is set to TCP"));
    return true;
  }
  StartTimer(options().connect_timeout);
  lifeline_.RunChore(
      context_.environment,
      [rdma = context_.rdma, local = LocalAddress(tcp_->socket())] {
        return rdma->Routes(local.get());
      },
      [this, id](Result<std::vector<rdma::Route>> routes) { Offer(id, std::move(routes)); });
  return true;
}

void Greeter::Offer(uint64_t id, Result<std::vector<rdma::Route>> routes) {
  wire::OpenResponse response;
  response.set_version(kLinkVersion);
  response.set_nonce(id);
  Introduce(*response.mutable_server());
  response.set_bulk_method(wire::BULK_METHOD_CHUNKS);
  response.set_why_no_nics(std::string(routes.status().message()));
  if (routes.ok()) routes_ = *std::move(routes);
  for (const rdma::Route& route : routes_) {
    wire::NicOffer& nic = *response.add_nics();
    nic.set_name(route.nic->name());
    nic.set_gid(route.gid.data(), route.gid.size());
    nic.set_infiniband(route.infiniband);
  }
  SendCall({.correlation_id = id}, &response);
  step_ = Step::kChoosing;
  if (routes_.empty()) Finish(TakeTcpLink());
}

void Greeter::TryRdma(const CallFrame& call) {
  wire::TryRdmaRequest request;
  if (!ParseFrameMessage(call, request) || request.server_nic() >= routes_.size()) {
    return Finish(Status(Code::kBadRequest, "the client asked for a NIC that was not offered"));
  }
  DropRdma();
  probed_ = false;
  step_ = Step::kWorking;
  using Outcome = Result<std::unique_ptr<rdma::Endpoint>>;
  lifeline_.RunChore(
      context_.environment,
      [route = routes_[request.server_nic()], rdma = context_.rdma,
       peer = request.client()]() -> Outcome {
        GDRPC_ASSIGN_OR_RETURN(auto endpoint, rdma::Endpoint::Create(route, rdma->options()));
        GDRPC_RETURN_IF_ERROR(Connect(*endpoint, peer));
        return endpoint;
      },
      [this, id = call.meta.correlation_id, peer = request.client()](Outcome endpoint) {
        Answer(id, std::move(endpoint), peer);
      });
}

void Greeter::Answer(uint64_t id, Result<std::unique_ptr<rdma::Endpoint>> endpoint,
                     const wire::RdmaEndpoint& peer) {
  step_ = Step::kChoosing;
  wire::RdmaEndpoint description;
  if (endpoint.ok()) Describe(**endpoint, description);
  const Status status = endpoint.ok() ? StartRdma(*std::move(endpoint), peer) : endpoint.status();
  SendCall({.error_code = static_cast<int32_t>(status.code()),
            .error_text = status.message(),
            .correlation_id = id},
           status.ok() ? &description : nullptr);
}

void Greeter::OnRdmaFrame(const Frame& frame) {
  if (!probed_ && IsControl(frame, ControlType::kProbe)) {
    probed_ = true;
    SendControl(*rdma_, ControlType::kProbe, frame.body);
  } else if (probed_ && IsControl(frame, ControlType::kCommit)) {
    Finish(TakeRdmaLink());
  } else {
    DropRdma();
  }
}

// The client finds out by its own means, and tries another pair or leaves.
void Greeter::OnRdmaFailed(const Status& /*why*/) { DropRdma(); }

}  // namespace gdrpc
