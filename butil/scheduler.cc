#include <gdrpc/butil/scheduler.h>

namespace gdrpc {
namespace {

// Tasks that keep posting tasks get this many rounds before I/O has its turn.
constexpr int kRoundsPerTurn = 4;

Task* ClosedMark() { return reinterpret_cast<Task*>(alignof(Task)); }

}  // namespace

Scheduler::~Scheduler() {
  while (!new_timers_.empty()) new_timers_.Pop()->scheduler_ = nullptr;
  for (Timer* timer : timers_) timer->scheduler_ = nullptr;
}

TimePoint Scheduler::NextTimer() {
  SortNewTimers();
  return timers_.empty() ? TimePoint::max() : timers_[0]->when_;
}

[[gnu::noinline]] void Scheduler::SortNewTimers() {
  while (!new_timers_.empty()) {
    timers_.push_back(new_timers_.Pop());
    PlaceTimer(timers_.back(), timers_.size() - 1);
  }
  new_timers_due_ = TimePoint::max();
}

void Scheduler::RemoveFromHeap(Timer* timer) {
  Timer* last = timers_.back();
  timers_.pop_back();
  if (last != timer) PlaceTimer(last, timer->index_);
}

inline bool Scheduler::HasDueTimer() {
  if (new_timers_due_ <= now_) SortNewTimers();
  return !timers_.empty() && timers_[0]->when_ <= now_;
}

[[gnu::noinline]] void Scheduler::ExpireTimers() {
  // Bounded, so that a timer which restarts itself with no delay does not hold the loop for ever.
  for (size_t left = timers_.size(); left != 0 && HasDueTimer(); --left) {
    Timer* timer = timers_[0];
    timer->Remove();
    // The function may destroy its own timer.
    const std::function<void()> on_expiry = timer->on_expiry_;
    on_expiry();
  }
}

// Puts `timer` into the hole at `index`, moving the hole up or down until the heap is in order.
void Scheduler::PlaceTimer(Timer* timer, size_t index) {
  const auto fill_from = [&](size_t other) {
    timers_[index] = timers_[other];
    timers_[index]->index_ = index;
    index = other;
  };
  while (index > 0 && timer->when_ < timers_[(index - 1) / 2]->when_) fill_from((index - 1) / 2);
  for (size_t child = 2 * index + 1; child < timers_.size(); child = 2 * index + 1) {
    if (child + 1 < timers_.size() && timers_[child + 1]->when_ < timers_[child]->when_) ++child;
    if (timer->when_ <= timers_[child]->when_) break;
    fill_from(child);
  }
  timers_[index] = timer;
  timer->index_ = index;
}

bool Scheduler::PostFromOutside(Task* task) {
  Task* top = posted_.load(std::memory_order_acquire);
  do {
    if (top == ClosedMark()) return false;
    task->next_task = top;
  } while (!posted_.compare_exchange_weak(top, task));
  if (top == nullptr) OnPosted();
  return true;
}

[[gnu::noinline]] void Scheduler::AcceptPosted(Task* newest_first) {
  Task* oldest_first = nullptr;
  while (newest_first != nullptr) {
    Task* task = std::exchange(newest_first, newest_first->next_task);
    task->next_task = std::exchange(oldest_first, task);
  }
  while (oldest_first != nullptr) ready_.Push(std::exchange(oldest_first, oldest_first->next_task));
}

bool Scheduler::HasTasks() const { return HasRound() || (!closed_ && HasPosted()); }

[[gnu::always_inline]] inline void Scheduler::RunRound() {
  // Twice, so that the calls which completions start share one write.
  for (int pass = 0; pass < 2 && !ready_.empty(); ++pass) {
    task_time_ = TimePoint::min();
    TaskQueue batch = std::exchange(ready_, {});
    while (Task* task = batch.Pop()) task->Run();
  }
  if (deferred_.empty()) return;
  IntrusiveList<Deferred> requested;
  requested.TakeAll(deferred_);
  while (!requested.empty()) {
    // The function may destroy its own Deferred.
    const std::function<void()> function = requested.Pop()->function_;
    function();
  }
}

bool Scheduler::RunDue(TimePoint now) {
  now_ = now;
  const bool quiet = !HasRound() && posted_.load(std::memory_order_relaxed) == nullptr &&
                     now < new_timers_due_ && (timers_.empty() || now < timers_[0]->when_);
  return !quiet && RunWork();
}

[[gnu::noinline]] bool Scheduler::RunWork() {
  if (!closed_ && posted_.load(std::memory_order_relaxed) != nullptr) {
    AcceptPosted(posted_.exchange(nullptr));
  }
  const bool timer_due = HasDueTimer();
  if (!timer_due && !HasRound()) return false;
  const Scope scope(*this);
  if (timer_due) ExpireTimers();
  for (int round = 0; round < kRoundsPerTurn && HasRound(); ++round) RunRound();
  return true;
}

void Scheduler::Close() {
  if (closed_) return;
  const Scope scope(*this);
  closed_ = true;
  AcceptPosted(posted_.exchange(ClosedMark()));
  while (HasRound()) RunRound();
}

}  // namespace gdrpc
