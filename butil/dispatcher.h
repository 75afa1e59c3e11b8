#pragma once

#include <atomic>

#include <gdrpc/butil/event_loop.h>
#include <gdrpc/butil/worker_pool.h>

namespace gdrpc {

// Gives a worker pool the tasks that one loop produces.
//
// For a quick task, the hops to a worker and back cost more than all else. So while tasks are quick
// and frequent, one worker borrows the loop, and steps aside from it to run each of them itself.
// Tasks still run on the pool's threads, outside any loop, and may block: the loop's own thread
// then takes the loop back within two milliseconds, and tasks go to other workers for a while.
//
// Stop the pool, and then the loop, before destroying this.
class Dispatcher final : public Executor, private Task {
 public:
  Dispatcher(EventLoop& loop, WorkerPool& pool);

  bool PostTask(Task* task) override;

 private:
  void ConsiderLending();
  void Run() override;
  bool RunWaiting(EventLoop::Loan& loan, TaskTimes& times);
  void Spill();

  EventLoop& loop_;
  WorkerPool& pool_;
  std::atomic<bool> borrower_called_{false};

  // These belong to the loop.
  TaskQueue waiting_;  // For the borrower.
  Deferred after_absence_;
  TimePoint last_post_;
  int frequent_posts_ = 0;
  TimePoint wary_until_;
};

}  // namespace gdrpc
