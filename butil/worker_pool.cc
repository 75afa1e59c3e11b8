#include <pthread.h>
#include <sched.h>

#include <csignal>
#include <system_error>

#include <gdrpc/butil/error.h>
#include <gdrpc/butil/worker_pool.h>

namespace gdrpc {

Result<std::thread> StartThread(const std::string& name, std::function<void()> body) {
  // The new thread inherits this mask. Faults stay open, so that crash handlers still run.
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGPROF}) {
    sigdelset(&blocked, fault);
  }
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  Result<std::thread> thread = [&]() -> Result<std::thread> {
    try {
      return std::thread([name, body = std::move(body)] {
        pthread_setname_np(pthread_self(), name.substr(0, 15).c_str());
        body();
      });
    } catch (const std::system_error& error) {
      return Error(Code::kSystemError, "cannot start the thread {}: {}", name, error.what());
    }
  }();
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return thread;
}

bool WorkerPool::PostTask(Task* task) {
  const std::lock_guard lock(mutex_);
  if (stopping_) return false;
  Recruit();
  if (threads_.empty()) return false;
  queue_.Push(task);
  return true;
}

void WorkerPool::Recruit() {
  if (spinning_) return called_.store(true, std::memory_order_relaxed);
  if (recruiting_) return;
  if (idle_ != 0) {
    recruiting_ = true;
    wake_.notify_one();
  } else if (threads_.size() < max_threads_) {
    Result<std::thread> thread = StartThread(name_, [this] { ThreadMain(); });
    if (!thread.ok()) return;
    recruiting_ = true;
    threads_.push_back(std::move(*thread));
  }
}

void WorkerPool::ThreadMain() {
  current_ = this;
  std::unique_lock lock(mutex_);
  recruiting_ = false;
  for (;;) {
    if (Task* task = queue_.Pop()) {
      if (!queue_.empty()) Recruit();
      lock.unlock();
      task->Run();
      lock.lock();
    } else if (stopping_) {
      return;
    } else {
      AwaitTask(lock);
    }
  }
}

// May return with none.
void WorkerPool::AwaitTask(std::unique_lock<std::mutex>& lock) {
  if (!std::exchange(spinning_, true)) {
    Spin(lock);
    spinning_ = false;
    if (!queue_.empty() || stopping_) return;
  }
  ++idle_;
  wake_.wait(lock);
  --idle_;
  recruiting_ = false;
}

void WorkerPool::Spin(std::unique_lock<std::mutex>& lock) {
  called_.store(false, std::memory_order_relaxed);
  lock.unlock();
  spinner_.OnWork();
  // The caller still holds the mutex for a moment, and waiting for it would mean sleeping.
  while (!called_.load(std::memory_order_relaxed) || !lock.try_lock()) {
    const TimePoint now = Clock::now();
    spinner_.OnIdle(now);
    if (spinner_.ShouldSleep(now)) return lock.lock();
    if (!spinner_.ShouldYield(now)) continue;
    sched_yield();
    spinner_.OnYielded(now, Clock::now());
  }
}

void WorkerPool::Stop() {
  std::call_once(stopped_, [this] {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    called_.store(true, std::memory_order_relaxed);
    wake_.notify_all();
    // The list may still grow, since a task that was posted may wait for another.
    for (size_t i = 0; i < threads_.size(); ++i) {
      std::thread thread = std::move(threads_[i]);
      lock.unlock();
      thread.join();
      lock.lock();
    }
  });
}

}  // namespace gdrpc
