#pragma once

#include <memory>

#include <gdrpc/butil/event_loop.h>
#include <gdrpc/butil/unique_fd.h>
#include <gdrpc/rdma/endpoint.h>
#include <gdrpc/rpc/transport/transport.h>

namespace gdrpc {

// Both lanes on an RDMA endpoint.
class RdmaTransport final : public Transport, private rdma::Endpoint::Listener, private FdWatcher {
 public:
  // `endpoint` is connected, and `registrar` is its NIC's. Destroying an endpoint blocks, so that
  // is left to `chores`.
  static Result<std::unique_ptr<RdmaTransport>> Start(EventLoop& loop, Executor& chores,
                                                      std::unique_ptr<rdma::Endpoint> endpoint,
                                                      std::shared_ptr<Registrar> registrar);
  ~RdmaTransport() override;

  // Keeps the socket that set the connection up, and fails when that closes: an idle queue pair
  // does not notice that its peer has gone.
  Status Tie(UniqueFd socket);

  Reach Classify(const Block& block, Direction direction) const override;
  bool PostSend(const IOBuf& chunk, uint32_t tag) override {
    return endpoint_->PostSend(chunk, tag);
  }
  bool PostReceive(const IOBuf& chunk) override { return endpoint_->PostReceive(chunk); }
  void Flush() override;
  void Close() override;

 private:
  RdmaTransport(EventLoop& loop, Executor& chores, std::unique_ptr<rdma::Endpoint> endpoint,
                std::shared_ptr<Registrar> registrar);

  Reach ClassifyRegion(const Region* region) const;
  void Untie();

  void OnBytes(std::span<const std::byte> bytes) override;
  void OnWritable() override { Flush(); }
  void OnChunksSent(size_t count) override;
  void OnChunkReceived(uint32_t tag, size_t length) override;
  void OnFailed(Status status) override { Fail(status); }
  void OnDrained() override;
  void OnFdReady(uint32_t epoll_events) override;

  EventLoop& loop_;
  Executor& chores_;
  std::unique_ptr<rdma::Endpoint> endpoint_;
  UniqueFd socket_;
  bool drained_ = false;
};

}  // namespace gdrpc
