#include <algorithm>
#include <thread>

#include <gdrpc/gpu/poll_pacer.h>

namespace gdrpc {
namespace {

using std::chrono::nanoseconds;

// With nothing to poll. It covers a peer process's turn on the GPU and the switches around it.
constexpr nanoseconds kLinger = std::chrono::microseconds(400);
constexpr nanoseconds kLongestSleep = std::chrono::milliseconds(1);
// A yield that takes this long gave the core to a busy thread. Lingering then delays new work by a
// whole time slice, while a sleeper would be woken at once, so it stops for a while.
constexpr nanoseconds kSlowYield = std::chrono::milliseconds(1);
constexpr nanoseconds kCrowdedFor = std::chrono::milliseconds(100);
constexpr int kLockAttempts = 100;

}  // namespace

// The thread sees the ring before the ringer has unlocked, and a plain lock would then sleep.
std::unique_lock<std::mutex> PollPacer::Lock() {
  for (int i = 0; i < kLockAttempts; ++i) {
    if (mutex_.try_lock()) return {mutex_, std::adopt_lock};
  }
  return std::unique_lock(mutex_);
}

std::unique_lock<std::mutex> PollPacer::Answer() {
  std::unique_lock lock = Lock();
  rung_.store(false, std::memory_order_relaxed);
  return lock;
}

void PollPacer::Pause(bool polling) {
  const auto now = std::chrono::steady_clock::now();
  const nanoseconds waited = now - since_;
  if (polling ? waited <= spin_ : waited <= kLinger && now >= crowded_until_) {
    std::this_thread::yield();
    if (std::chrono::steady_clock::now() - now > kSlowYield) crowded_until_ = now + kCrowdedFor;
    return;
  }
  std::unique_lock lock(mutex_);
  const auto is_rung = [this] { return rung(); };
  if (polling) {
    wake_.wait_for(lock, std::min(waited / 8, kLongestSleep), is_rung);
  } else {
    wake_.wait(lock, is_rung);
  }
}

}  // namespace gdrpc
