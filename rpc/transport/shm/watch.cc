#include <algorithm>

#include <gdrpc/rpc/transport/shm/watch.h>

namespace gdrpc::shm {
namespace {

// On a busy loop, a ring is put to sleep once it has been quiet for between one and two of these.
constexpr Duration kReviewInterval = std::chrono::milliseconds(20);

}  // namespace

void Watch::Wake(Member& member) {
  if (member.index_ == Member::kUnwatched) {
    member.asleep_.store(0, std::memory_order_relaxed);
    member.index_ = entries_.size();
    entries_.emplace_back();
  }
  entries_[member.index_] = {member.Awaited(), &member, loop_.now()};
  loop_.StartPolling(this);
}

void Watch::Remove(Member& member) {
  if (member.index_ == Member::kUnwatched) return;
  entries_.back().member->index_ = member.index_;
  entries_[std::exchange(member.index_, Member::kUnwatched)] = entries_.back();
  entries_.pop_back();
}

bool Watch::Poll() {
  if (loop_.now() >= next_review_) {
    next_review_ = loop_.now() + kReviewInterval;
    PutToSleep(loop_.now() - kReviewInterval);
  }
  std::shared_ptr<Watch> keep;
  for (size_t left = entries_.size(); left != 0 && !entries_.empty(); --left) {
    if (next_ >= entries_.size()) next_ = 0;
    const Entry& entry = entries_[next_++];
    if (entry.awaited.pending()) continue;
    Member& member = *entry.member;
    if (!member.Serve()) continue;
    if (member.index_ != Member::kUnwatched) {
      entries_[member.index_] = {member.Awaited(), &member, loop_.now()};
    }
    if (left == 1) return true;
    // Its answers leave before the next is served. The tasks may destroy any member.
    if (keep == nullptr) keep = shared_from_this();
    loop_.RunDue(loop_.now());
  }
  return keep != nullptr;
}

void Watch::Arm() {
  const bool expecting = std::any_of(entries_.begin(), entries_.end(), [](const Entry& entry) {
    return entry.member->ExpectsPeer();
  });
  if (!expecting) PutToSleep(TimePoint::max());
  if (!entries_.empty()) loop_.StartPolling(this);
}

void Watch::PutToSleep(TimePoint inactive_since) {
  for (const Entry& entry : entries_) {
    if (entry.last_active < inactive_since)
      entry.member->asleep_.store(1, std::memory_order_relaxed);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (size_t i = entries_.size(); i-- != 0;) {
    const Entry& entry = entries_[i];
    if (entry.last_active >= inactive_since) continue;
    if (entry.member->CanSleep()) {
      Remove(*entry.member);
    } else {
      entry.member->asleep_.store(0, std::memory_order_relaxed);
    }
  }
}

std::shared_ptr<Watch> Watches::Of(EventLoop& loop) {
  const std::lock_guard lock(mutex_);
  std::erase_if(watches_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Watch> watch = watches_[&loop].lock();
  if (watch == nullptr) watches_[&loop] = watch = std::make_shared<Watch>(loop);
  return watch;
}

}  // namespace gdrpc::shm
