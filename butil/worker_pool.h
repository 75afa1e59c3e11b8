#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include <gdrpc/butil/spinner.h>
#include <gdrpc/butil/status.h>
#include <gdrpc/butil/task.h>

namespace gdrpc {

// Starts a named thread that receives no asynchronous signals.
Result<std::thread> StartThread(const std::string& name, std::function<void()> body);

// Runs tasks that may block. A waiting task gets an idle thread or, up to the limit, a new one, so
// it never waits for another task to end before the limit is reached.
class WorkerPool final : public Executor {
 public:
  // One thread that has run out of tasks polls for up to `spin` before it sleeps, so that the next
  // task needs no wake-up.
  WorkerPool(std::string name, size_t max_threads, Duration spin = {})
      : name_(std::move(name)), max_threads_(max_threads), spinner_(spin) {}
  ~WorkerPool() override { Stop(); }

  // Also false if there is no thread and the system refuses to start one.
  bool PostTask(Task* task) override;

  // Finishes the tasks already posted and ends the threads. Not from one of them; idempotent.
  void Stop();

  // Whether this thread belongs to the pool.
  bool IsCurrent() const { return current_ == this; }

 private:
  void Recruit();
  void ThreadMain();
  void AwaitTask(std::unique_lock<std::mutex>& lock);
  void Spin(std::unique_lock<std::mutex>& lock);

  static inline thread_local const WorkerPool* current_ = nullptr;

  const std::string name_;
  const size_t max_threads_;
  std::mutex mutex_;
  std::condition_variable wake_;
  TaskQueue queue_;
  std::vector<std::thread> threads_;
  size_t idle_ = 0;
  // A thread is on its way to the queue. Only one is called at a time, and it calls the next if it
  // leaves tasks behind, so a burst of short tasks wakes few threads.
  bool recruiting_ = false;
  bool spinning_ = false;
  bool stopping_ = false;
  std::once_flag stopped_;
  // For the thread that spins.
  alignas(64) std::atomic<bool> called_{false};
  Spinner spinner_;
};

}  // namespace gdrpc
