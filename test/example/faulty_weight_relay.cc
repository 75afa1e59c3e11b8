// A first receiver for weight_sync's chain that checks nothing, and spoils one tensor on its way to
// the real receiver behind it.

#include <iostream>
#include <string>

#include <gflags/gflags.h>

#include <gdrpc/example/peer_process.h>
#include <gdrpc/example/weight_sync/protocol.h>

DEFINE_string(listen, "127.0.0.1:0", "HOST:PORT to serve on.");
DEFINE_string(next, "", "HOST:PORT of the real receiver.");
DEFINE_string(fault, "",
              "drop, corrupt, rename or repeat. With hide_ before it, checks seem to pass.");

namespace gdrpc::weights {
namespace {

constexpr std::string_view kVictim = "model.layers.7.mlp.up_proj.weight";

Status Forward(const Channel& next, std::string_view method, RequestView request,
               ResponseSlot response, const IOBuf& attachment = {}) {
  Controller call;
  call.request_attachment() = attachment;
  return next.Call(method, call, request, response);
}

Status Push(const Channel& next, PushRequest request, IOBuf tensor) {
  const auto forward = [&] { return Forward(next, kPushMethod, request, nullptr, tensor); };
  if (request.name() != kVictim) return forward();
  if (FLAGS_fault.ends_with("drop")) return {};
  if (FLAGS_fault == "rename") request.set_name("model.layers.99.mlp.up_proj.weight");
  if (FLAGS_fault == "repeat") GDRPC_RETURN_IF_ERROR(forward());
  if (FLAGS_fault.ends_with("corrupt")) {
    GDRPC_ASSIGN_OR_RETURN(std::string bytes, tensor.to_string());
    bytes.back() ^= 1;
    tensor = IOBuf(bytes);
  }
  return forward();
}

Status Serve() {
  const StopSignals signals;
  Runtime runtime;
  const Channel next = runtime.Connect(FLAGS_next);
  Server server(runtime);
  server.Handle<BeginRequest, BeginResponse>(
      kBeginMethod, [&](ServerCall&, const BeginRequest& request, BeginResponse* response) {
        return Forward(next, kBeginMethod, request, response);
      });
  server.Handle<PushRequest, PushResponse>(
      kPushMethod, [&](ServerCall& call, const PushRequest& request, PushResponse*) {
        return Push(next, request, call.request_attachment());
      });
  server.Handle(kCheckMethod, [&](ServerCall& call) {
    const Status status = Forward(next, kCheckMethod, call.request(), nullptr);
    return FLAGS_fault.starts_with("hide_") ? Status() : status;
  });
  server.Handle(kCommitMethod, [&](ServerCall& call) {
    return Forward(next, kCommitMethod, call.request(), &call.response());
  });
  return ServeUntilStopped(server, FLAGS_listen, signals);
}

}  // namespace
}  // namespace gdrpc::weights

int main(int argc, char** argv) {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  const gdrpc::Status status = gdrpc::weights::Serve();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
