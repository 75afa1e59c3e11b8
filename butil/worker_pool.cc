#include <pthread.h>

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
  if (recruiting_) return;
  if (idle_ != 0) {
    recruiting_ = true;
    wake_.notify_one();
    return;
  }
  if (threads_.size() < max_threads_) {
    if (Result<std::thread> thread = StartThread(name_, [this] { ThreadMain(); }); thread.ok()) {
      recruiting_ = true;
      threads_.push_back(*std::move(thread));
      return;
    }
  }
  saturated_.store(true, std::memory_order_relaxed);
}

std::chrono::nanoseconds WorkerPool::usual_task_time() const {
  const std::lock_guard lock(mutex_);
  return times_.usual();
}

void WorkerPool::ThreadMain() {
  current_ = this;
  std::unique_lock lock(mutex_);
  recruiting_ = false;
  for (;;) {
    if (Task* task = queue_.Pop()) {
      if (!queue_.empty()) {
        Recruit();
      } else if (saturated()) {
        saturated_.store(false, std::memory_order_relaxed);
      }
      lock.unlock();
      const auto start = std::chrono::steady_clock::now();
      task->Run();
      const auto time = std::chrono::steady_clock::now() - start;
      lock.lock();
      times_.Record(time);
    } else if (stopping_) {
      return;
    } else {
      ++idle_;
      wake_.wait(lock);
      --idle_;
      recruiting_ = false;
    }
  }
}

void WorkerPool::Stop() {
  std::call_once(stopped_, [this] {
    std::unique_lock lock(mutex_);
    stopping_ = true;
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
