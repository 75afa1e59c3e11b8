#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include <gdrpc/butil/status.h>
#include <gdrpc/butil/task.h>

namespace gdrpc {

// Starts a named thread that receives no asynchronous signals.
Result<std::thread> StartThread(const std::string& name, std::function<void()> body);

// A moving average of how long tasks take, which no single task moves far.
class TaskTimes {
 public:
  explicit TaskTimes(std::chrono::nanoseconds assumed) : usual_(assumed) {}

  std::chrono::nanoseconds usual() const { return usual_; }
  void Record(std::chrono::nanoseconds time) {
    usual_ +=
        (std::min<std::chrono::nanoseconds>(time, std::chrono::milliseconds(1)) - usual_) / 64;
  }

 private:
  std::chrono::nanoseconds usual_;
};

// Runs tasks that may block. A waiting task gets an idle thread or, up to the limit, a new one, so
// it never waits for another task to end before the limit is reached.
class WorkerPool final : public Executor {
 public:
  WorkerPool(std::string name, size_t max_threads)
      : name_(std::move(name)), max_threads_(max_threads) {}
  ~WorkerPool() override { Stop(); }

  // Also false if there is no thread and the system refuses to start one.
  bool PostTask(Task* task) override;

  // Finishes the tasks already posted and ends the threads. Not from one of them; idempotent.
  void Stop();

  // Whether this thread belongs to the pool.
  bool IsCurrent() const { return current_ == this; }

  // Whether a task waits because the limit has been reached.
  bool saturated() const { return saturated_.load(std::memory_order_relaxed); }
  // Tasks count as slow until a hundred or so have shown otherwise.
  std::chrono::nanoseconds usual_task_time() const;

 private:
  void Recruit();
  void ThreadMain();

  static inline thread_local const WorkerPool* current_ = nullptr;

  const std::string name_;
  const size_t max_threads_;
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  TaskQueue queue_;
  std::vector<std::thread> threads_;
  size_t idle_ = 0;
  // A thread is on its way to the queue. Only one is called at a time, and it calls the next if it
  // leaves tasks behind, so a burst of short tasks wakes few threads.
  bool recruiting_ = false;
  bool stopping_ = false;
  std::once_flag stopped_;
  TaskTimes times_{std::chrono::microseconds(50)};
  alignas(64) std::atomic<bool> saturated_{false};
};

}  // namespace gdrpc
