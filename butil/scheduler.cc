#include <gdrpc/butil/scheduler.h>

namespace gdrpc {
namespace {

// Tasks that keep posting tasks get this many rounds before I/O has its turn.
constexpr int kRoundsPerTurn = 4;

Task* ClosedMark() { return reinterpret_cast<Task*>(alignof(Task)); }

}  // namespace

void Timer::Start(Scheduler& scheduler, TimePoint when) {
  Stop();
  scheduler_ = &scheduler;
  when_ = when;
  scheduler.timers_.push_back(this);
  scheduler.PlaceTimer(this, scheduler.timers_.size() - 1);
}

void Timer::Remove() {
  Scheduler& scheduler = *std::exchange(scheduler_, nullptr);
  Timer* last = scheduler.timers_.back();
  scheduler.timers_.pop_back();
  if (last != this) scheduler.PlaceTimer(last, index_);
}

void Deferred::Withdraw() {
  if (scheduler_ != nullptr) std::exchange(scheduler_, nullptr)->deferred_[index_] = nullptr;
}

Scheduler::~Scheduler() {
  for (Timer* timer : timers_) timer->scheduler_ = nullptr;
  for (Deferred* deferred : deferred_) {
    if (deferred != nullptr) deferred->scheduler_ = nullptr;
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

void Scheduler::AcceptPosted(Task* newest_first) {
  Task* oldest_first = nullptr;
  while (newest_first != nullptr) {
    Task* task = std::exchange(newest_first, newest_first->next_task);
    task->next_task = std::exchange(oldest_first, task);
  }
  while (oldest_first != nullptr) ready_.Push(std::exchange(oldest_first, oldest_first->next_task));
}

bool Scheduler::HasTasks() const {
  return !ready_.empty() || !deferred_.empty() || (!closed_ && HasPosted());
}

bool Scheduler::RunDue(TimePoint now) {
  const Scope scope(*this);
  now_ = now;
  if (!closed_ && posted_.load(std::memory_order_relaxed) != nullptr) {
    AcceptPosted(posted_.exchange(nullptr));
  }
  bool ran = false;
  // Bounded, so that a timer which restarts itself with no delay does not hold the loop for ever.
  for (size_t left = timers_.size(); left != 0 && !timers_.empty() && NextTimer() <= now_; --left) {
    Timer* timer = timers_[0];
    timer->Remove();
    // The function may destroy its own timer.
    const std::function<void()> on_expiry = timer->on_expiry_;
    on_expiry();
    ran = true;
  }
  for (int round = 0; round < kRoundsPerTurn && RunRound(); ++round) ran = true;
  return ran;
}

bool Scheduler::RunRound() {
  if (ready_.empty() && deferred_.empty()) return false;
  // Twice, so that the calls which completions start share one write.
  for (int pass = 0; pass < 2; ++pass) {
    TaskQueue batch = std::exchange(ready_, {});
    while (Task* task = batch.Pop()) task->Run();
  }
  const size_t requested = deferred_.size();
  for (size_t i = 0; i < requested; ++i) {
    Deferred* deferred = deferred_[i];
    if (deferred == nullptr) continue;
    deferred->Withdraw();
    // The function may destroy its own Deferred.
    const std::function<void()> function = deferred->function_;
    function();
  }
  deferred_.erase(deferred_.begin(), deferred_.begin() + static_cast<ptrdiff_t>(requested));
  for (Deferred* later : deferred_) {
    if (later != nullptr) later->index_ -= requested;
  }
  return true;
}

void Scheduler::Close() {
  if (closed_) return;
  const Scope scope(*this);
  closed_ = true;
  AcceptPosted(posted_.exchange(ClosedMark()));
  while (RunRound()) {
  }
}

}  // namespace gdrpc
