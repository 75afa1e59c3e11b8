#include <algorithm>
#include <thread>

#include <gdrpc/test/support/sim_nic/delivery.h>
#include <gdrpc/test/support/sim_nic/wire.h>
#include <gdrpc/test/support/sim_nic/world.h>

namespace gdrpc::sim {
namespace {

constexpr size_t kAll = std::numeric_limits<size_t>::max();
constexpr uint64_t kLongestTurn = 8;
constexpr uint64_t kRoundsPerPause = 64;

size_t Drain(World& world, std::deque<Completion>& done, size_t limit) {
  size_t count = 0;
  for (; count < limit && !done.empty(); ++count) {
    PushCompletion(world, std::move(done.front()));
    done.pop_front();
  }
  return count;
}

}  // namespace

void Wire::MarkBusy(Qp& qp) {
  if (!std::exchange(qp.listed_busy, true)) busy_.push_back(&qp);
}

bool Wire::MayDeliver(const Qp& qp) {
  if (qp.sends.empty() || (rules.paused && Chooses(*rules.paused, qp.info))) return false;
  const Qp* peer = rules.deliver_at_arming ? world_.FindQp(qp.info.peer) : nullptr;
  if (peer == nullptr) return true;
  const auto& cq = *static_cast<const Cq*>(peer->recv_cq);
  return cq.channel == nullptr || cq.about_to_arm || cq.arming != Cq::Arming::kNone;
}

bool Wire::Holds(const QpInfo& info, bool receive) const {
  return rules.held && (!receive || rules.hold_receives) && Chooses(*rules.held, info);
}

bool Wire::Publish(Qp& qp, size_t limit) {
  size_t count = 0;
  if (!Holds(qp.info, true)) count += Drain(world_, qp.receives_done, limit);
  if (!Holds(qp.info, false)) count += Drain(world_, qp.sends_done, limit);
  return count > 0;
}

void Wire::PublishAll() {
  for (Qp* qp : busy_) Publish(*qp, kAll);
}

template <typename Turn>
bool Wire::Round(Turn turn) {
  bool moved = false;
  // NOLINTNEXTLINE(modernize-loop-convert): a delivery adds its receiver to the list.
  for (size_t i = 0; i < busy_.size(); ++i) {
    Qp& qp = *busy_[i];
    for (size_t left = turn(); left > 0 && MayDeliver(qp) && DeliverOne(world_, qp); --left) {
      moved = true;
    }
    moved |= Publish(qp, turn());
  }
  std::erase_if(busy_, [](Qp* qp) {
    qp->listed_busy = !qp->sends.empty() || !qp->sends_done.empty() || !qp->receives_done.empty();
    return !qp->listed_busy;
  });
  return moved;
}

void Wire::Settle() {
  if (!rules.longest_delay) {
    SettleNow();
  } else if (!busy_.empty()) {
    work_.notify_one();
  }
}

void Wire::SettleNow() {
  while (Round([] { return kAll; })) {
  }
}

size_t Wire::Deliver(size_t count, const QpFilter& senders, bool shuffled) {
  size_t delivered = 0;
  for (; delivered < count; ++delivered) {
    std::vector<Qp*> waiting;
    for (Qp* qp : busy_) {
      if (!qp->sends.empty() && Chooses(senders, qp->info)) waiting.push_back(qp);
    }
    std::sort(waiting.begin(), waiting.end(), [](const Qp* a, const Qp* b) {
      return a->sends.front().posted_at < b->sends.front().posted_at;
    });
    if (shuffled) std::shuffle(waiting.begin(), waiting.end(), world_.random);
    const auto deliver = [&](Qp* qp) { return DeliverOne(world_, *qp); };
    if (std::none_of(waiting.begin(), waiting.end(), deliver)) break;
    PublishAll();
  }
  Settle();
  return delivered;
}

size_t Wire::ReleaseHeld() {
  size_t count = orphans_.size();
  for (Completion& orphan : orphans_) PushCompletion(world_, std::move(orphan));
  orphans_.clear();
  for (Qp* qp : busy_) {
    count += Drain(world_, qp->receives_done, kAll) + Drain(world_, qp->sends_done, kAll);
  }
  return count;
}

void Wire::Forget(Qp& qp, bool keep_completions) {
  std::erase(busy_, &qp);
  qp.listed_busy = false;
  if (!keep_completions) return;
  Publish(qp, kAll);
  for (std::deque<Completion>* done : {&qp.receives_done, &qp.sends_done}) {
    for (Completion& completion : *done) {
      completion.qp = nullptr;
      orphans_.push_back(std::move(completion));
    }
  }
}

void Wire::Forget(const Cq& cq) {
  std::erase_if(orphans_, [&](const Completion& orphan) { return orphan.cq == &cq; });
}

void Wire::RunDelays() {
  std::mt19937_64& random = world_.random;
  std::unique_lock lock(world_.mutex);
  while (rules.longest_delay) {
    const uint64_t longest = rules.longest_delay.value_or(std::chrono::microseconds()).count();
    std::shuffle(busy_.begin(), busy_.end(), random);
    // A random turn may be empty, so only a round of real turns shows that nothing can move.
    if (!Round([&] { return random() % (kLongestTurn + 1); }) && !Round([] { return 1; })) {
      work_.wait(lock);
      continue;
    }
    const uint64_t pause = random() % kRoundsPerPause == 0 ? random() % (longest + 1) : 0;
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
    lock.lock();
  }
}

void Wire::StopDelays() {
  rules.longest_delay.reset();
  work_.notify_one();
}

}  // namespace gdrpc::sim
