#include <gdrpc/butil/dispatcher.h>

namespace gdrpc {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

// A worker borrows the loop after this many tasks in a row, each within the gap of the last.
constexpr int kFrequentPosts = 32;
constexpr Duration kLongestGap = 500us;
// The usual time of a task, below which it does so, and above which it gives the loop back.
constexpr Duration kQuickTask = 10us;
constexpr Duration kSlowTask = 20us;
// Tasks that arrive together get this long, in all and each. The rest are better run in parallel.
constexpr Duration kTimePerBatch = 20us;
constexpr Duration kTimePerBatchedTask = 2us;
// After a task has held the loop up. Such tasks thus have it for under a hundredth of the time.
constexpr Duration kWaryTime = 250ms;

}  // namespace

Dispatcher::Dispatcher(EventLoop& loop, WorkerPool& pool)
    : loop_(loop), pool_(pool), after_absence_([this] {
        if (!loop_.is_lent()) wary_until_ = loop_.now() + kWaryTime;
        Spill();
      }) {}

bool Dispatcher::PostTask(Task* task) {
  if (!loop_.IsCurrent()) return pool_.PostTask(task);
  const bool frequent = loop_.now() - last_post_ < kLongestGap;
  last_post_ = loop_.now();
  if (loop_.is_lent()) {
    waiting_.Push(task);
    return true;
  }
  Spill();
  if (!pool_.PostTask(task)) return false;
  frequent_posts_ = frequent ? frequent_posts_ + 1 : 0;
  if (frequent_posts_ == kFrequentPosts) ConsiderLending();
  return true;
}

void Dispatcher::ConsiderLending() {
  frequent_posts_ = 0;
  if (loop_.now() < wary_until_ || pool_.usual_task_time() >= kQuickTask || pool_.saturated())
    return;
  if (!borrower_called_.exchange(true) && !pool_.PostTask(this)) borrower_called_ = false;
}

// On the worker that is to borrow the loop.
void Dispatcher::Run() {
  EventLoop::Loan loan(loop_);
  borrower_called_ = false;
  if (!loan.held()) return;
  last_post_ = Clock::now();
  TaskTimes times{Duration()};
  // The pool may need this thread for tasks that came earlier, or from other loops.
  while (loan.Turn() && !pool_.saturated()) {
    if (!waiting_.empty() && !RunWaiting(loan, times)) return;
    if (times.usual() >= kSlowTask || loop_.now() - last_post_ >= kLongestGap) break;
  }
  Spill();
}

// False if the loop has been taken back.
bool Dispatcher::RunWaiting(EventLoop::Loan& loan, TaskTimes& times) {
  after_absence_.Request(loop_);
  TimePoint now = Clock::now();
  for (TimePoint end = now + kTimePerBatch; now < end && !waiting_.empty();
       end += kTimePerBatchedTask) {
    if (!loan.StepAsideFor(waiting_.Pop())) return false;
    const TimePoint start = std::exchange(now, Clock::now());
    times.Record(now - start);
  }
  after_absence_.Withdraw();
  Spill();
  return true;
}

void Dispatcher::Spill() {
  while (Task* task = waiting_.Pop()) {
    // The pool has begun to stop since the task was accepted.
    if (!pool_.PostTask(task)) task->Run();
  }
}

}  // namespace gdrpc
