#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace gdrpc {

// Paces a thread that polls a GPU. A wait that the driver ends could not also be ended by new work,
// and a host function would hold up its stream. Internal; for one thread.
class PollPacer {
 public:
  // Call when a poll found something, or work was added.
  void Reset() { since_ = std::chrono::steady_clock::now(); }

  // Yields at first. Then it sleeps on `wake` for an eighth of the time since Reset, up to 1 ms.
  void Pause(std::unique_lock<std::mutex>& lock, std::condition_variable& wake) const {
    const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - since_;
    if (waited > kSpin) {
      wake.wait_for(lock, std::min(waited / 8, kLongestSleep));
      return;
    }
    lock.unlock();
    std::this_thread::yield();
    lock.lock();
  }

 private:
  static constexpr std::chrono::nanoseconds kSpin = std::chrono::microseconds(500);
  static constexpr std::chrono::nanoseconds kLongestSleep = std::chrono::milliseconds(1);

  std::chrono::steady_clock::time_point since_;
};

}  // namespace gdrpc
