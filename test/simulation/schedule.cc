#include <algorithm>
#include <deque>

#include <gdrpc/rpc/connection/server_connection.h>
#include <gdrpc/test/simulation/call.h>
#include <gdrpc/test/simulation/fake_transport.h>
#include <gdrpc/test/simulation/schedule.h>

namespace gdrpc::simulation {
namespace {

using std::chrono::milliseconds;

// Both are far above what the slowest sound schedule needs.
constexpr Duration kGrace = milliseconds(200);
constexpr Duration kAmpleTime = milliseconds(5000);

enum class Fault {
  kNone,
  kPause,    // One end freezes for much less than the grace, which must harm nobody.
  kFreeze,   // For about the grace, or until the other end has nothing more to do.
  kKill,     // The other end is told.
  kVanish,   // The other end is not.
  kBreak,    // One end's transport fails, and the other end learns of it.
  kUnheard,  // The same, and it does not.
};

// The sizes and the fate of a schedule.
struct Outline {
  explicit Outline(Random& random)
      : large(random.OneIn(40)),
        chunk_size(large ? random.Between(8000, 40000) : random.Pick<size_t>({16, 48, 100, 256})),
        scale(large ? 40000 : chunk_size * random.Between(1, 6)),
        stock(random.OneIn(16)),
        rdma(!stock && !random.OneIn(3)),
        drain(random.OneIn(12)),
        fault(random.OneIn(3)
                  ? random.Pick({Fault::kPause, Fault::kFreeze, Fault::kFreeze, Fault::kKill,
                                 Fault::kVanish, Fault::kBreak, Fault::kBreak, Fault::kUnheard})
                  : Fault::kNone) {}

  // A stock client is not warned of a drain, so its requests can meet a closed socket.
  bool connection_may_fail() const { return fault > Fault::kPause || (stock && drain); }
  // Shorter where it may have to be sat out.
  Duration ample_timeout() const { return connection_may_fail() ? 2 * kGrace : kAmpleTime; }

  const bool large;
  const size_t chunk_size;
  const size_t scale;
  const bool stock;
  const bool rdma;
  const bool drain;
  const Fault fault;
};

RuntimeOptions RandomOptions(Random& random, const Outline& outline) {
  static const RuntimeOptions defaults;
  RuntimeOptions options = defaults;
  options.timeout = outline.ample_timeout();
  options.grace = kGrace;
  options.pool_wait = random.OneIn(6) ? random.UpTo(milliseconds(3)) : kAmpleTime;
  options.max_message_size = kMiB;
  options.max_attachment_size = random.OneIn(24) ? outline.scale / 2 : kGiB;
  options.max_backlog = random.OneIn(6) ? 0 : kGiB;
  options.chunk_size = outline.chunk_size;
  options.window = outline.chunk_size * random.Pick({1, 2, 4, 8, 32}) / 2;
  options.landing_quota = random.Pick({size_t{1}, outline.scale, kGiB});
  options.staging_budget = outline.chunk_size * random.Pick({1, 2, 4, 100, 100});
  return options;
}

class Schedule {
 public:
  Schedule(uint64_t seed, bool trace, Coverage& coverage)
      : world_(seed, trace, coverage),
        memory_(world_),
        outline_(world_.random),
        hosts_{{{world_, memory_, world_.processes[0], "client",
                 RandomOptions(world_.random, outline_), outline_.scale},
                {world_, memory_, world_.processes[1], "server",
                 RandomOptions(world_.random, outline_), outline_.scale}}},
        setting_{world_,
                 hosts_[0],
                 hosts_[1],
                 outline_.scale,
                 outline_.large,
                 outline_.stock,
                 outline_.connection_may_fail(),
                 outline_.drain} {}

  std::string Run() {
    for (const auto act : {&Schedule::Begin, &Schedule::CheckCalls, &Schedule::CheckMemory,
                           &Schedule::Disconnect, &Schedule::Audit}) {
      (this->*act)();
      world_.Run();
      if (!world_.violation().empty()) break;
    }
    return world_.violation();
  }

 private:
  void Begin();
  void Connect();
  Link NewLink(int side);
  std::shared_ptr<MethodTable> Methods();
  Call* CallOf(const IncomingCall& incoming);
  void Strike(int side);
  void OnClosed(const Connection& connection);
  void CheckCalls();
  void CheckMemory();
  void StopServer(TimePoint when);
  void Disconnect();
  void Audit();

  World world_;
  Memory memory_;
  const Outline outline_;
  std::array<Host, 2> hosts_;
  Setting setting_;
  Wire wire_;
  std::deque<Call> calls_;
  std::unique_ptr<ClientConnection> client_;
  std::unique_ptr<ServerConnection> server_;
  bool disconnecting_ = false;
};

void Schedule::Begin() {
  Random& random = world_.random;
  Coverage& count = world_.count;
  ++count.schedules;
  ++(outline_.stock  ? count.stock_schedules
     : outline_.rdma ? count.rdma_schedules
                     : count.tcp_schedules);
  Connect();

  const auto sometime = [this] { return world_.now() + world_.SomeTime(); };
  for (size_t i = random.Between(1, 6); i != 0; --i) {
    Call& call = calls_.emplace_back(setting_, calls_.size());
    world_.OnLoop(hosts_[0].process, random.OneIn(2) ? world_.now() : sometime(), [this, &call] {
      if (client_ != nullptr && client_->accepts_calls()) call.Start(*client_);
    });
  }
  for (Host& host : hosts_) {
    if (random.OneIn(10)) world_.InHardware(sometime(), [&host] { host.Squeeze(); });
  }
  if (outline_.drain) {
    world_.OnLoop(hosts_[1].process, sometime(), [this] {
      world_.Trace("server: drains");
      ++world_.count.server_drains;
      if (server_ != nullptr) server_->Drain();
      // As Server::Stop does, since a peer that does not read can hold a drain up for ever.
      if (outline_.connection_may_fail()) StopServer(world_.now() + world_.random.UpTo(4 * kGrace));
    });
  }
  if (outline_.fault == Fault::kNone) return;
  const auto strike = [this, side = random.Pick({0, 1})] { Strike(side); };
  if (random.OneIn(3)) return world_.InHardware(sometime(), strike);
  // Most faults are aimed at a transfer, which a random time would mostly miss.
  wire_.on_posted = [this, strike, left = random.Between(1, 12)]() mutable {
    if (--left == 0) world_.InHardware(world_.After(Step::kDma), strike);
  };
}

Link Schedule::NewLink(int side) {
  Host& host = hosts_[side];
  const Host& peer = hosts_[1 - side];
  const auto in_frame = world_.random.Pick<size_t>({0, 8, outline_.scale / 3, outline_.scale});
  std::unique_ptr<Transport> transport =
      (outline_.rdma ? NewFakeRdma : NewFakeTcp)(host, wire_, side, in_frame);
  const RuntimeOptions& options = host.options();
  world_.Trace("{}: window {}, quota {}, staging {}, {} bytes in a frame", host.name,
               options.window, options.landing_quota, options.staging_budget, in_frame);
  auto terms = std::make_shared<LinkTerms>(
      LinkTerms{std::string(peer.name), transport->traits().kind, transport->traits().nic,
                outline_.stock, peer.options().max_message_size, peer.options().max_attachment_size,
                wire_.chunk_size, wire_.depth});
  return {std::move(transport), std::move(terms)};
}

void Schedule::Connect() {
  Random& random = world_.random;
  wire_.chunk_size = outline_.chunk_size;
  wire_.depth = random.Pick<size_t>({1, 2, 3, 4, 8});
  world_.Trace("{}{}, chunks of {} at depth {}, fault {}", outline_.rdma ? "rdma" : "tcp",
               outline_.stock ? " to a stock peer" : "", wire_.chunk_size, wire_.depth,
               static_cast<int>(outline_.fault));
  const auto landing = [&random] {
    return random.Pick<std::optional<Location>>(
        {std::nullopt, Location::Host(), Location::Pinned(0), Location::Device(1)});
  };

  Link link = NewLink(0);
  client_ = std::make_unique<ClientConnection>(hosts_[0].environment(), std::move(link), landing(),
                                               [this] {
                                                 OnClosed(*client_);
                                                 client_.reset();
                                               });
  link = NewLink(1);
  auto session = std::make_shared<ServerSession>(
      ServerSession{hosts_[1].environment(), nullptr, link.terms, Methods()});
  server_ = std::make_unique<ServerConnection>(std::move(session), std::move(link.transport),
                                               hosts_[1].workers, landing(), [this] {
                                                 OnClosed(*server_);
                                                 server_.reset();
                                               });
}

Call* Schedule::CallOf(const IncomingCall& incoming) {
  uint8_t index = 0;
  const bool known = incoming.request().copy_to(&index, 1).ok() && index < calls_.size();
  world_.Check(known, "the server was given a request that nobody sent");
  return known ? &calls_[index] : nullptr;
}

std::shared_ptr<MethodTable> Schedule::Methods() {
  const Server::Handler handler = [this](ServerCall& incoming) {
    Call* call = CallOf(incoming);
    return call != nullptr ? call->Handle(incoming) : Status();
  };
  const Server::PlaceHook hook = [this](Placement placement) {
    if (Call* call = CallOf(placement)) call->Place(std::move(placement));
  };
  auto methods = std::make_shared<MethodTable>();
  for (const bool hooked : {false, true}) {
    for (const bool on_loop : {false, true}) {
      const Status added =
          methods->Add(MethodFor(hooked, on_loop), handler, hooked ? hook : nullptr, {on_loop});
      world_.Check(added.ok(), "{}", added.message());
    }
  }
  return methods;
}

// A process that dies is modelled as one that freezes and is cut off. It is thawed at the very end,
// so that its memory can be accounted for too.
void Schedule::Strike(int side) {
  const Fault fault = outline_.fault;
  Process& process = hosts_[side].process;
  world_.Trace("{}: fault {} strikes", hosts_[side].name, static_cast<int>(fault));
  if (fault >= Fault::kBreak) {
    ++world_.count.transport_failures;
    wire_.cut = fault == Fault::kUnheard;
    return world_.OnLoop(process, world_.After(Step::kCompletion), [this, side] {
      const Code code = outline_.rdma ? Code::kRdmaFailed : Code::kConnectionFailed;
      if (wire_.ends[side] != nullptr) wire_.ends[side]->Break({code, "the transport failed"});
    });
  }
  world_.Freeze(process);
  if (fault >= Fault::kKill) {
    ++world_.count.deaths;
    if (fault == Fault::kKill && wire_.ends[side] != nullptr) wire_.ends[side]->HangUp();
    wire_.cut = true;
    return;
  }
  ++world_.count.freezes;
  if (fault == Fault::kFreeze && world_.random.OneIn(2)) return;
  const Duration pause = world_.random.UpTo(fault == Fault::kPause ? kGrace / 20 : 3 * kGrace);
  world_.InHardware(world_.now() + pause, [this, side] {
    world_.Trace("{}: thaws", hosts_[side].name);
    world_.Thaw(hosts_[side].process);
  });
}

void Schedule::OnClosed(const Connection& connection) {
  const Status& why = connection.failure();
  world_.Trace("a connection has closed: {}", why.message());
  world_.count.grace_expiries += why.code() == Code::kPeerSilent ? 1 : 0;
  const bool hung_up = why.message().ends_with("the peer closed the connection");
  const bool orderly = why.code() == Code::kStopping || hung_up;
  const bool fair = outline_.connection_may_fail()
                        ? orderly || why.code() == Code::kPeerSilent ||
                              why.message().ends_with("the transport failed")
                        : orderly && (disconnecting_ || outline_.drain);
  world_.Check(fair, "the connection failed for no fault: {}", why.message());
}

// Whatever has become of its peer, an end that runs has finished with every call.
void Schedule::CheckCalls() {
  TimePoint last_end;
  for (Call& call : calls_) {
    if (!hosts_[0].process.frozen()) call.CheckEnded();
    last_end = std::max(last_end, call.ended_at());
  }
  // A gdrpc server is told of a call's end, and does not wait for the deadline.
  world_.Check(outline_.connection_may_fail() || outline_.stock || world_.now() < last_end + kGrace,
               "work went on for {} ns after the last call", (world_.now() - last_end).count());
  if (hosts_[1].process.frozen()) return;
  world_.Check(!outline_.drain || server_ == nullptr, "the server never finished draining");
  for (Call& call : calls_) call.Forget();
}

void Schedule::CheckMemory() {
  for (Host& host : hosts_) {
    if (!host.process.frozen()) memory_.CheckReleased(host.process);
  }
  for (Host& host : hosts_) world_.Thaw(host.process);
}

void Schedule::Disconnect() {
  world_.Trace("the schedule is over");
  disconnecting_ = true;
  for (Call& call : calls_) call.Forget();
  world_.OnLoop(hosts_[0].process, world_.now(), [this] {
    if (client_ != nullptr) client_->Close({Code::kStopping, "the channel was closed"});
  });
  StopServer(world_.After(Step::kUser));
}

void Schedule::StopServer(TimePoint when) {
  world_.OnLoop(hosts_[1].process, when, [this] {
    if (server_ != nullptr) server_->Close({Code::kStopping, "the server has stopped"});
  });
}

void Schedule::Audit() {
  world_.Check(client_ == nullptr && server_ == nullptr, "a connection never closed");
  for (Call& call : calls_) call.Audit();
  for (Host& host : hosts_) {
    for (FakeGpu& gpu : host.gpus) gpu.RevealWrites();
    memory_.CheckReleased(host.process);
  }
  memory_.CheckCanaries();
}

}  // namespace

std::string RunSchedule(uint64_t seed, bool trace, Coverage& coverage) {
  auto schedule = std::make_unique<Schedule>(seed, trace, coverage);
  std::string violation = schedule->Run();
  // Connections with calls in flight cannot be destroyed.
  if (!violation.empty()) (void)schedule.release();
  return violation;
}

}  // namespace gdrpc::simulation
