#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include <gdrpc/rpc/connection/client_connection.h>
#include <gdrpc/rpc/server_call.h>
#include <gdrpc/test/simulation/loan.h>

namespace gdrpc::simulation {

// What the calls of one schedule share.
struct Setting {
  World& world;
  Host& client;
  Host& server;
  size_t scale;  // Attachments are no larger.
  bool large_messages;
  bool stock;
  // Something may happen to the connection that gives any call the right to fail.
  bool connection_may_fail;
  bool server_drains;

  size_t cancels = 0;
};

// The name of the method that runs where and how the arguments say.
std::string_view MethodFor(bool has_place_hook, bool on_loop);

// One call's user code, at both ends: it draws a plan, acts it out and judges what it sees.
class Call final : public ClientCall {
 public:
  // Its request message starts with `index`.
  Call(Setting& setting, size_t index);

  // On the client's loop.
  void Start(ClientConnection& connection);
  // The server's hook and handler.
  void Place(Placement placement);
  Status Handle(ServerCall& call);

  TimePoint ended_at() const { return ended_at_; }
  void CheckEnded();
  // Drops what the server's code never answered.
  void Forget();
  // When all is over.
  void Audit();

 private:
  enum class Placing { kNoHook, kOwnMemory, kPool, kWrongSize, kReject, kDrop, kNever };
  enum class Answer { kReply, kEcho, kError, kDrop, kNever };

  void Plan();
  void Doom(Code code);
  Bytes Message();
  void CancelAt(TimePoint when);
  void Cancel();
  void OnEnded() override;
  void JudgeSuccess();
  void JudgeFailure();

  void Decide(Placement placement);
  void CheckRequest(ServerCall& call);
  Status Respond(ServerCall& call);
  void WatchCaller(IncomingCall& call);
  void CheckLanded(const IOBuf& landed, const Loan& source);

  Setting& setting_;
  World& world_;
  const size_t index_;

  // The plan.
  Bytes request_message_;
  Bytes request_bytes_;
  Bytes reply_message_;
  Bytes reply_bytes_;
  Placing placing_ = Placing::kNoHook;
  Answer answer_ = Answer::kReply;
  std::optional<size_t> destination_size_;
  bool direct_ = false;
  bool doomed_ = false;
  std::vector<Code> fair_failures_;

  Loan request_source_;
  Loan request_destination_;
  Loan reply_message_source_;
  Loan reply_source_;
  Loan reply_destination_;
  Kernel client_kernel_;
  Kernel place_kernel_;
  Kernel reply_kernel_;
  Segments kernel_input_;  // What that one reads of a request in the pool.
  Placement kept_placement_;
  ServerCall kept_call_;

  // What has happened.
  bool started_ = false;
  TimePoint give_up_at_;
  TimePoint ended_at_;
  Progress progress_;
  int ends_ = 0;
  int hook_runs_ = 0;
  int handler_runs_ = 0;
  int failure_reports_ = 0;
  int departures_ = 0;
  bool accepted_ = false;
};

}  // namespace gdrpc::simulation
