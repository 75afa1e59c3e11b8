#pragma once

#include <deque>
#include <list>
#include <memory>

#include <gdrpc/butil/latch.h>
#include <gdrpc/rpc/connection/client_connection.h>
#include <gdrpc/rpc/core/runtime_core.h>
#include <gdrpc/rpc/link/dialer.h>

namespace gdrpc {

// What stands behind a Channel: it gets a connection, and holds calls while there is none.
class ChannelCore final : public Tenant,
                          private CallHolder,
                          public std::enable_shared_from_this<ChannelCore> {
 public:
  // The result is for users and their calls in flight. When the last copy goes, the channel closes.
  static std::shared_ptr<ChannelCore> Open(std::shared_ptr<RuntimeCore> runtime,
                                           std::string_view address, const ChannelOptions& options);

  // For any thread. The loop is null only if the status is not ok.
  const Status& status() const { return status_; }
  EventLoop* loop() const { return context_.loop; }
  const Environment& environment() const { return context_.environment; }
  void Evict() override;
  void Join() override { closed_.Wait(); }

  // On the loop, for a call that has begun.
  void Start(ClientCall& call);

 private:
  ChannelCore(std::shared_ptr<RuntimeCore> runtime, const ChannelOptions& options);
  Status Init(std::string_view address);

  void EndEarly(ClientCall& call, const Status& why) override;
  std::string DescribeWait(const ClientCall& call) const override;

  void Dial();
  void OnDialed(Result<Link> link);
  void EndWaiting(const Status& why);
  void Close();
  void CheckClosed();

  const std::shared_ptr<RuntimeCore> runtime_;
  const ChannelOptions options_;
  LinkContext context_{};
  HostPort server_;
  Status status_;
  Latch closed_;

  std::deque<ClientCall*> waiting_;
  std::unique_ptr<Dialer> dialer_;
  Timer redial_;
  Duration redial_delay_{};
  Status last_failure_;
  // The last may take calls; the others are winding down.
  std::list<std::unique_ptr<ClientConnection>> connections_;
  bool closing_ = false;
};

}  // namespace gdrpc
