#pragma once

#include <deque>

#include <gdrpc/rpc/connection/client_call.h>
#include <gdrpc/rpc/connection/connection.h>
#include <gdrpc/rpc/connection/id_table.h>

namespace gdrpc {

// The client's end of a connection: it takes each call from its request to its end.
class ClientConnection final : public Connection, public CallHolder {
 public:
  ClientConnection(Environment environment, Link link, std::optional<Location> device_landing,
                   std::function<void()> on_closed);

  bool accepts_calls() const { return !failed() && !server_stopping_; }
  // The call has begun, and the connection accepts calls.
  void Start(ClientCall& call);

  void EndEarly(ClientCall& call, const Status& why) override;
  std::string DescribeWait(const ClientCall& call) const override;

 private:
  void OnFrame(const Frame& frame) override;
  void OnCallFrame(const CallFrame& frame) override;
  bool OnControlFrame(const Frame& frame) override;
  void EndAllCalls(const Status& why) override;
  bool HasCalls() const override { return !calls_.empty(); }

  void Enqueue(ClientCall& call);
  void Send(ClientCall& call);
  void SendInFull(ClientCall& call);
  void SendQueued();
  int32_t Depart(ClientCall& call);
  Meta RequestMeta(ClientCall& call);
  void OnShipped(ClientCall& call, const Status& status);
  void OnReply(ClientCall& call, const CallFrame& frame);
  void LandAttachment(ClientCall& call, Parcel&& parcel);
  void Land(ClientCall& call, Intake::Order order, Tally& tally, IOBuf& result);
  void Conclude(ClientCall& call, const Status& outcome);
  void EndIfSettled(ClientCall& call);
  void CloseIfStopping();

  IdTable<ClientCall> calls_;
  uint64_t last_id_ = 0;
  std::deque<ClientCall*> queued_;  // Waiting for the outbox to shrink.
  Timer queue_check_;
  bool server_stopping_ = false;
};

}  // namespace gdrpc
