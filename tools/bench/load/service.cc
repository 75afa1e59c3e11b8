#include <unistd.h>

#include <atomic>
#include <charconv>
#include <fstream>
#include <functional>
#include <mutex>
#include <string>

#include <gdrpc/example/peer_process.h>

#include "arena.h"
#include "service.h"

namespace gdrpc::bench {
namespace {

class Service {
 public:
  explicit Service(const Node& node) : node_(node) {}

  Status Echo(ServerCall& call) {
    if (thread_local bool counted = false; !std::exchange(counted, true)) ++echo_threads_;
    call.response_attachment() = std::move(call.request_attachment());
    return {};
  }

  Status Prepare(ServerCall& call) {
    GDRPC_ASSIGN_OR_RETURN(const std::string request, call.request().to_string());
    const auto shape = Json::parse(request).get<ArenaShape>();
    Replace({});
    GDRPC_ASSIGN_OR_RETURN(Arena arena, Arena::Allocate(node_, shape, Arena::kSource));
    GDRPC_RETURN_IF_ERROR(arena.Fill());
    Replace(std::move(arena));
    call.response().append("{}");
    return {};
  }

  Status Fetch(ServerCall& call) {
    GDRPC_ASSIGN_OR_RETURN(const std::string request, call.request().to_string());
    size_t piece = SIZE_MAX;
    std::from_chars(request.data(), request.data() + request.size(), piece);
    const std::lock_guard lock(mutex_);
    if (piece >= arena_.pieces().size()) return {Code::kBadRequest, "there is no such piece"};
    call.response_attachment() = arena_.pieces()[piece];
    return {};
  }

  Status Stats(ServerCall& call) {
    call.response().append(
        Json{{"resident_bytes", ResidentBytes()}, {"echo_threads", echo_threads_.load()}}.dump());
    return {};
  }

 private:
  void Replace(Arena arena) {
    const std::lock_guard lock(mutex_);
    std::swap(arena_, arena);
  }

  const Node& node_;
  std::atomic<int> echo_threads_ = 0;
  std::mutex mutex_;
  Arena arena_;
};

}  // namespace

Status Serve(const Node& node, int loops, std::string_view address, const StopSignals& signals) {
  Service service(node);
  ServerOptions options = node.server_options();
  options.loops = loops;
  Server server(*node.runtime, options);
  server.Handle(kEchoMethod, std::bind_front(&Service::Echo, &service), {}, {.on_loop = true});
  server.Handle(kFetchMethod, std::bind_front(&Service::Fetch, &service), {}, {.on_loop = true});
  server.Handle(kPrepareMethod, std::bind_front(&Service::Prepare, &service));
  server.Handle(kStatsMethod, std::bind_front(&Service::Stats, &service));
  return ServeUntilStopped(server, address, signals);
}

Result<Json> Ask(const Channel& channel, std::string_view method, const Json& request) {
  Controller call;
  std::string response;
  GDRPC_RETURN_IF_ERROR(channel.Call(method, call, request.dump(), &response));
  Json answer = Json::parse(response, nullptr, false);
  if (!answer.is_object()) return Status(Code::kBadResponse, "the reply is not a JSON object");
  return answer;
}

size_t ResidentBytes() {
  size_t mapped_pages = 0;
  size_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

}  // namespace gdrpc::bench
