#include <algorithm>

#include <gdrpc/test/simulation/call.h>

namespace gdrpc::simulation {
namespace {

constexpr Code kRejected{7001};
constexpr Code kHandlerError{7002};
// After the grace come a drain, a copy, a flush and a few turns of the loop.
constexpr Duration kWindDown = 4 * kLongestStep;

}  // namespace

std::string_view MethodFor(bool has_place_hook, bool on_loop) {
  if (has_place_hook) return on_loop ? "sim.S/PlaceOnLoop" : "sim.S/Place";
  return on_loop ? "sim.S/OnLoop" : "sim.S/Plain";
}

Call::Call(Setting& setting, size_t index)
    : setting_(setting),
      world_(setting.world),
      index_(index),
      request_source_(setting.client, "a request's source"),
      request_destination_(setting.server, "a request's destination"),
      reply_message_source_(setting.server, "a reply's message"),
      reply_source_(setting.server, "a reply's source"),
      reply_destination_(setting.client, "a reply's destination"),
      client_kernel_([this] {
        request_source_.RunKernel();
        reply_destination_.RunKernel();
      }),
      place_kernel_([this] { request_destination_.RunKernel(); }),
      reply_kernel_([this] {
        for (const Segment& input : kernel_input_) {
          setting_.server.memory.Access("the handler's kernel", input.data, input.size);
        }
        reply_source_.RunKernel();
      }) {}

void Call::Doom(Code code) {
  doomed_ = true;
  fair_failures_.push_back(code);
}

Bytes Call::Message() {
  Random& random = world_.random;
  if (!setting_.large_messages || random.OneIn(2)) {
    return RandomBytes(random, random.Below(24));
  }
  return RandomBytes(random, kMaxMessageInFrame - 2 + random.Below(random.OneIn(2) ? 4 : 4000));
}

void Call::Plan() {
  Random& random = world_.random;
  request_message_ = Message();
  reply_message_ = Message();
  for (Bytes* bytes : {&request_bytes_, &reply_bytes_}) {
    const auto most = random.Pick<size_t>({0, 8, setting_.scale, setting_.scale, setting_.scale});
    *bytes = RandomBytes(random, random.Between(0, most));
  }
  placing_ = random.Pick({Placing::kNoHook, Placing::kNoHook, Placing::kOwnMemory,
                          Placing::kOwnMemory, Placing::kPool});
  if (random.OneIn(16)) {
    placing_ =
        random.Pick({Placing::kWrongSize, Placing::kReject, Placing::kDrop, Placing::kNever});
  }
  answer_ = random.OneIn(6) ? Answer::kEcho : Answer::kReply;
  if (random.OneIn(16)) answer_ = random.Pick({Answer::kError, Answer::kDrop, Answer::kNever});
  if (answer_ == Answer::kEcho) reply_bytes_ = request_bytes_;
  if (random.OneIn(2)) destination_size_ = reply_bytes_.size() + (random.OneIn(24) ? 1 : 0);
  direct_ = random.OneIn(10);
  if (random.OneIn(direct_ ? 1 : 4) && !random.OneIn(4)) {
    for (Loan* loan :
         {&request_source_, &request_destination_, &reply_source_, &reply_destination_}) {
      loan->UseOnlyRegistered();
    }
  }

  const bool unknown = random.OneIn(100);
  const std::string_view name = MethodFor(placing_ != Placing::kNoHook, random.OneIn(2));
  world_.Check(method.Assign(unknown ? "sim.S/Unknown" : name).ok(), "a method's name is refused");

  const bool unanswered = placing_ == Placing::kNever || answer_ == Answer::kNever;
  timeout = random.OneIn(6) ? kNoTimeout : setting_.client.options().timeout;
  if (unanswered || random.OneIn(8)) {
    timeout = Duration(1) + 2 * world_.SomeTime();
    fair_failures_.push_back(Code::kDeadlineExceeded);
  }
  if (unanswered) Doom(Code::kDeadlineExceeded);
  if (unknown) Doom(Code::kNoMethod);
  if (placing_ == Placing::kReject) Doom(kRejected);
  if (answer_ == Answer::kError) Doom(kHandlerError);
  if (placing_ == Placing::kDrop || answer_ == Answer::kDrop) Doom(Code::kInternal);
  if (placing_ == Placing::kWrongSize ||
      destination_size_.value_or(reply_bytes_.size()) != reply_bytes_.size()) {
    Doom(Code::kSizeMismatch);
  }
  if (request_bytes_.size() > setting_.server.options().max_attachment_size ||
      reply_bytes_.size() > setting_.client.options().max_attachment_size) {
    Doom(Code::kTooLarge);
  }
  if (direct_) fair_failures_.push_back(Code::kPathUnavailable);
  if (setting_.server.options().max_backlog == 0) fair_failures_.push_back(Code::kOvercrowded);
  if (setting_.server_drains) fair_failures_.push_back(Code::kStopping);
  if (setting_.connection_may_fail) {
    fair_failures_.insert(fair_failures_.end(), {Code::kConnectionFailed, Code::kRdmaFailed,
                                                 Code::kPeerSilent, Code::kDeadlineExceeded});
  }
}

// The client.

void Call::Start(ClientConnection& connection) {
  Random& random = world_.random;
  Host& client = setting_.client;
  Plan();
  started_ = true;
  ++world_.count.calls;
  give_up_at_ = deadline = After(world_.now(), timeout);
  // Nothing else ends such a call if its peer has vanished.
  if (timeout == kNoTimeout && setting_.connection_may_fail) {
    CancelAt(world_.now() + 2 * client.options().timeout);
  }

  const auto first = static_cast<std::byte>(index_);
  request.message.append(&first, 1);
  request.message.append(request_message_.data(), request_message_.size());
  const bool on_stream = random.OneIn(4);
  request.attachment = request_source_.Source(request_bytes_, on_stream);
  request.require_direct = direct_;
  if (destination_size_)
    destination = reply_destination_.Destination(*destination_size_, on_stream);
  if (on_stream) (void)RecordFence(client.environment(), &client_kernel_);

  if (random.OneIn(8)) CancelAt(world_.now() + 2 * world_.SomeTime());
  on_progress = [this, cancel_odds = random.Pick<size_t>({0, 0, 0, 0, 6})](const Progress& now) {
    world_.Check(now.moved >= progress_.moved && now.moved <= now.granted &&
                     now.granted <= now.size && ends_ == 0,
                 "call {} was told of impossible progress", index_);
    world_.count.replies_before_completions +=
        progress_.granted == 0 && shipment != nullptr ? 1 : 0;
    progress_ = now;
    if (world_.random.OneIn(cancel_odds)) CancelAt(world_.After(Step::kTurn));
  };

  world_.Trace(
      "call {} starts {}: {}+{} bytes out in {} parts, {}+{} back; placing {}, answer {}, "
      "destination {}, direct {}, stream {}, timeout {} ns",
      index_, method.full(), request.message.size(), request_bytes_.size(),
      request_source_.parts().size(), reply_message_.size(), reply_bytes_.size(),
      static_cast<int>(placing_), static_cast<int>(answer_), destination_size_.has_value(), direct_,
      on_stream, timeout.count());
  Begin(*client.process.loop);
  connection.Start(*this);
}

void Call::CancelAt(TimePoint when) {
  world_.OnLoop(setting_.client.process, when, [this] { Cancel(); });
}

void Call::Cancel() {
  if (holder == nullptr) return;
  world_.Trace("call {} is cancelled while {}", index_, holder->DescribeWait(*this));
  if (phase != Phase::kEnding) {
    Coverage& count = world_.count;
    ++count.cancels;
    ++setting_.cancels;
    count.cancels_mid_request += shipment != nullptr && request_source_.touched() ? 1 : 0;
    count.cancels_mid_reply += progress_.granted != 0 ? 1 : 0;
  }
  fair_failures_.push_back(Code::kCancelled);
  give_up_at_ = std::min(give_up_at_, world_.now());
  holder->EndEarly(*this, {Code::kCancelled, "the call was cancelled"});
}

void Call::OnEnded() {
  world_.Trace("call {} ends: {}", index_, status.ok() ? "ok" : status.message());
  world_.Check(++ends_ == 1, "call {} ended twice", index_);
  ended_at_ = world_.now();
  if (response_in_frame) response.append(response_in_frame->data(), response_in_frame->size());
  const Host& client = setting_.client;
  const Duration late = ended_at_ - std::max(give_up_at_, client.process.last_thaw());
  world_.Check(late <= client.options().grace + kWindDown,
               "call {} ended {} ns after its deadline or its cancel", index_, late.count());
  if (status.ok()) {
    JudgeSuccess();
  } else {
    JudgeFailure();
  }
  response.clear();
  response_attachment.clear();
  request_source_.Reclaim("its call ended");
  reply_destination_.Reclaim("its call ended");
}

void Call::JudgeSuccess() {
  Memory& memory = setting_.client.memory;
  world_.Check(!doomed_ && handler_runs_ == 1, "call {} succeeded, but should not have", index_);
  world_.Check(memory.Holds("the caller", response, reply_message_),
               "call {} succeeded with a wrong reply message", index_);
  world_.Check(memory.Holds("the caller", response_attachment, reply_bytes_),
               "call {} succeeded with wrong bytes in its reply", index_);
  if (destination_size_) {
    world_.Check(*destination_size_ == 0 || reply_destination_.touched(),
                 "call {} left its destination unused", index_);
  } else if (answer_ == Answer::kReply) {
    CheckLanded(response_attachment, reply_source_);
  }
  const size_t staged =
      sent.staged_here + sent.staged_at_peer + received.staged_here + received.staged_at_peer;
  world_.Check(!direct_ || staged == 0, "call {} demanded a direct path and staged {} bytes",
               index_, staged);

  Coverage& count = world_.count;
  ++count.successes;
  count.successes_with_no_deadline += timeout == kNoTimeout ? 1 : 0;
  count.direct_successes += direct_ && received.device_here ? 1 : 0;
  count.bulk_messages += !setting_.stock && response.size() > kMaxMessageInFrame ? 1 : 0;
  count.successes_beside_a_cancel += setting_.cancels != 0 ? 1 : 0;
}

void Call::JudgeFailure() {
  const Code code = status.code();
  const bool fair =
      std::find(fair_failures_.begin(), fair_failures_.end(), code) != fair_failures_.end();
  world_.Check(fair || world_.IsExcused(status), "call {} failed for no fault of its own: {}",
               index_, status.message());
  world_.Check(!status.message().empty() && response.empty() && response_attachment.empty(),
               "call {} failed with no reason, or with a reply", index_);

  Coverage& count = world_.count;
  for (const auto& [counted, counter] : {std::pair(Code::kDeadlineExceeded, &count.deadlines),
                                         {Code::kSizeMismatch, &count.size_mismatches},
                                         {Code::kPathUnavailable, &count.staging_refusals},
                                         {Code::kTooLarge, &count.oversized},
                                         {Code::kOvercrowded, &count.overcrowded},
                                         {kRejected, &count.rejections},
                                         {kHandlerError, &count.handler_errors}}) {
    *counter += code == counted ? 1 : 0;
  }
  count.handlers_known_not_run += handler_may_have_run ? 0 : 1;
}

// For an attachment that nobody placed.
void Call::CheckLanded(const IOBuf& landed, const Loan& source) {
  if (setting_.stock) return;
  bool intact = landed.part_count() == source.parts().size();
  for (size_t i = 0; intact && i < landed.part_count(); ++i) {
    const IOBuf::Part part = landed.part(i);
    intact = part.size == source.parts()[i] &&
             reinterpret_cast<uintptr_t>(part.data) % IOBuf::kAlignment == 0;
  }
  world_.Check(intact, "an attachment of call {} lost its parts or their alignment", index_);
}

// The server.

void Call::WatchCaller(IncomingCall& call) {
  call.OnCallerLeft([this] { ++departures_; });
}

void Call::Place(Placement placement) {
  world_.Trace("call {} is at its place hook", index_);
  world_.Check(++hook_runs_ == 1 && placement.attachment_size() == request_bytes_.size(),
               "the place hook of call {} ran twice, or was given a wrong size", index_);
  if (placing_ != Placing::kNever && world_.random.OneIn(2)) return Decide(std::move(placement));
  kept_placement_ = std::move(placement);
  if (placing_ == Placing::kNever) return WatchCaller(kept_placement_);
  world_.OnThread(setting_.server.process, world_.After(Step::kUser),
                  [this] { Decide(std::move(kept_placement_)); });
}

void Call::Decide(Placement placement) {
  if (placing_ == Placing::kDrop) return;
  if (placing_ == Placing::kReject) return placement.Reject({kRejected, "the hook says no"});
  ++world_.count.placements;
  accepted_ = true;
  if (world_.random.OneIn(10)) CancelAt(world_.now() + world_.SomeTime() / 2);
  const auto on_failure = [this](const Status& why) {
    world_.Trace("call {} will not land: {}", index_, why.message());
    world_.Check(!why.ok(), "the place hook of call {} was told of a failure with no cause",
                 index_);
    ++failure_reports_;
    const bool stalled = timeout == kNoTimeout && why.code() == Code::kDeadlineExceeded;
    world_.count.stalled_requests += stalled ? 1 : 0;
    ++world_.count.placement_failures;
    request_destination_.Reclaim("on_failure ran");
  };
  if (placing_ == Placing::kPool) return placement.AcceptIntoPool(on_failure);
  const bool on_stream = world_.random.OneIn(4);
  if (on_stream) placement.set_stream(&place_kernel_);
  const size_t size = request_bytes_.size() + (placing_ == Placing::kWrongSize ? 1 : 0);
  placement.Accept(request_destination_.Destination(size, on_stream), on_failure);
}

void Call::CheckRequest(ServerCall& call) {
  Memory& memory = setting_.server.memory;
  world_.Check(memory.Holds("the handler", call.request().slice(1, SIZE_MAX), request_message_),
               "the handler of call {} was given a wrong message", index_);
  world_.Check(memory.Holds("the handler", call.request_attachment(), request_bytes_),
               "the handler of call {} was given wrong bytes", index_);
}

Status Call::Handle(ServerCall& call) {
  world_.Trace("call {} is at its handler", index_);
  world_.Check(++handler_runs_ == 1, "the handler of call {} ran twice", index_);
  world_.Check(accepted_ || placing_ == Placing::kNoHook, "call {} passed its place hook", index_);
  if (placing_ != Placing::kOwnMemory) CheckLanded(call.request_attachment(), request_source_);
  if (answer_ <= Answer::kError && world_.random.OneIn(2)) return Respond(call);

  CheckRequest(call);
  kept_call_ = call.Defer();
  if (answer_ == Answer::kNever) {
    kept_call_.request_attachment().clear();
    WatchCaller(kept_call_);
    return {};
  }
  world_.OnThread(setting_.server.process, world_.After(Step::kUser), [this] {
    ServerCall later = std::move(kept_call_);
    if (answer_ != Answer::kDrop) later.Reply(Respond(later));
  });
  return {};
}

Status Call::Respond(ServerCall& call) {
  CheckRequest(call);
  call.response() = reply_message_source_.Source(reply_message_, false, true);
  if (answer_ == Answer::kEcho) {
    call.response_attachment() = std::move(call.request_attachment());
    return {};
  }
  const bool on_stream = world_.random.OneIn(4);
  if (on_stream) call.set_stream(&reply_kernel_);
  if (on_stream && placing_ != Placing::kOwnMemory &&
      call.request_path().route != Path::Route::kHost) {
    kernel_input_ = SegmentsOf(call.request_attachment());
  }
  call.response_attachment() = reply_source_.Source(reply_bytes_, on_stream);
  return answer_ == Answer::kError ? Status(kHandlerError, "the handler says no") : Status();
}

// The end of the schedule.

void Call::CheckEnded() {
  world_.Check(ends_ == (started_ ? 1 : 0), "call {} never ended", index_);
}

void Call::Forget() {
  const bool kept = kept_placement_.valid() || kept_call_.valid();
  world_.Check(departures_ == (kept ? 1 : 0), "the server was told {} times that call {} had left",
               departures_, index_);
  departures_ = 0;
  kept_placement_ = {};
  kept_call_ = {};
}

void Call::Audit() {
  CheckEnded();
  world_.Check(handler_may_have_run || handler_runs_ == 0,
               "the handler of call {} ran, and its caller was told that it had not", index_);
  world_.Check(!accepted_ || handler_runs_ + failure_reports_ == 1,
               "call {} was accepted, and then its handler ran {} times and on_failure {}", index_,
               handler_runs_, failure_reports_);
}

}  // namespace gdrpc::simulation
