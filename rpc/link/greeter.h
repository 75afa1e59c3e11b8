#pragma once

#include <functional>
#include <string>
#include <vector>

#include <gdrpc/rdma/route.h>
#include <gdrpc/rpc/link/handshake.h>

namespace gdrpc {

// The server's half of the handshake. A client whose first frame is anything but a valid
// gdrpc.Link/Open is stock brpc.
class Greeter final : public Handshake {
 public:
  // `first` is a stock client's first frame, valid during the call, or else null.
  using Done = std::function<void(Result<Link> link, const Frame* first)>;

  // After Start succeeds, `done` runs once unless the greeter is cancelled. It must use
  // DestroyLater.
  Greeter(const LinkContext& context, std::string peer, bool offers_rdma, Done done)
      : Handshake(context, std::move(peer)), offers_rdma_(offers_rdma), done_(std::move(done)) {}

  Status Start(UniqueFd socket) { return StartTcp(std::move(socket)); }

 private:
  enum class Step { kNew, kWorking, kChoosing };

  bool Open(const CallFrame& call);
  void Offer(uint64_t id, Result<std::vector<rdma::Route>> routes);
  void TryRdma(const CallFrame& call);
  void Answer(uint64_t id, Result<std::unique_ptr<rdma::Endpoint>> endpoint,
              const wire::RdmaEndpoint& peer);
  void Finish(Result<Link> link, const Frame* first = nullptr);

  void OnTcpFrame(const Frame& frame) override;
  void OnTcpFailed(const Status& why) override { Finish(why); }
  void OnRdmaFrame(const Frame& frame) override;
  void OnRdmaFailed(const Status& why) override;
  void OnTimer() override;

  const bool offers_rdma_;
  const Done done_;
  Step step_ = Step::kNew;
  std::vector<rdma::Route> routes_;
  bool probed_ = false;
};

}  // namespace gdrpc
