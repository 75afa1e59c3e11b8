#pragma once

#include <condition_variable>
#include <cstddef>
#include <mutex>

#include <gdrpc/butil/status.h>

namespace gdrpc::bench {

// Waits for chains of calls, in which each callback starts the next call or ends its chain.
class CallChains {
 public:
  void Add() {
    const std::lock_guard lock(mutex_);
    ++running_;
  }

  void End(const Status& status) {
    const std::lock_guard lock(mutex_);
    if (status_.ok()) status_ = status;
    if (--running_ == 0) idle_.notify_all();
  }

  bool running() {
    const std::lock_guard lock(mutex_);
    return running_ > 0;
  }

  // Returns the first failure.
  Status Wait() {
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [this] { return running_ == 0; });
    return status_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable idle_;
  size_t running_ = 0;
  Status status_;
};

}  // namespace gdrpc::bench
