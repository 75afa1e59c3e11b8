#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include <gdrpc/gdrpc.h>

namespace gdrpc::kv {

// Cancels a call from another thread, some time after it is armed.
class CancelTimer {
 public:
  void Start(Controller& call, std::chrono::nanoseconds delay) {
    thread_ = std::jthread([this, &call, delay](const std::stop_token& stop) {
      std::unique_lock lock(mutex_);
      if (!changed_.wait(lock, stop, [this] { return armed_; })) return;
      changed_.wait_for(lock, stop, delay, [] { return false; });
      lock.unlock();
      if (!stop.stop_requested()) call.Cancel();
    });
  }

  // Thread-safe, and does not block.
  void Arm() {
    const std::lock_guard lock(mutex_);
    armed_ = true;
    changed_.notify_one();
  }

  // After this it leaves the call alone.
  void Stop() { thread_ = {}; }

 private:
  std::mutex mutex_;
  std::condition_variable_any changed_;
  bool armed_ = false;
  std::jthread thread_;
};

}  // namespace gdrpc::kv
