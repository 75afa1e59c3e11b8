#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace gdrpc {

// A mutex for state that two threads hardly ever want at once. Nobody is woken, so it takes one
// locked instruction where std::mutex takes two, and a waiter polls.
class BriefLock {
 public:
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) Contend();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::cold, gnu::noinline]] void Contend() {
    constexpr int kYields = 16;
    for (int tries = 0; held_.exchange(true, std::memory_order_acquire); ++tries) {
      // Only sleeping is sure to let a holder of lower priority run.
      tries < kYields ? std::this_thread::yield()
                      : std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }

  std::atomic<bool> held_{false};
};

}  // namespace gdrpc
