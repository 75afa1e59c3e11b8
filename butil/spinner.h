#pragma once

#include <chrono>
#include <utility>

#include <gdrpc/butil/scheduler.h>

namespace gdrpc {

// Paces a thread that polls for work: tells it when to offer its core to other threads, and when to
// give up and sleep. It reads no clock and makes no system call. For one thread at a time.
class Spinner {
 public:
  // How long the thread polls before it yields, while the core seems to be its own or shared.
  static constexpr Duration kPatienceAlone = std::chrono::microseconds(30);
  static constexpr Duration kPatienceShared = std::chrono::microseconds(2);

  explicit Spinner(Duration limit) : limit_(limit) {}

  // How long to poll in vain. Zero for a while after something that computes has taken the core.
  Duration limit(TimePoint now) const { return now < crowded_until_ ? Duration() : limit_; }
  // Counted from the first empty poll, since the work before it may have been long.
  Duration idle_time(TimePoint now) const { return idle_ ? now - idle_since_ : Duration(); }

  void OnWork() { idle_ = false; }

  void OnIdle(TimePoint now) {
    if (!std::exchange(idle_, true)) idle_since_ = last_yield_ = now;
  }

  // After OnIdle.
  bool ShouldSleep(TimePoint now) const { return now - idle_since_ >= limit(now); }
  bool ShouldYield(TimePoint now) const { return now - last_yield_ >= patience_; }

  // The thread yielded at `start`, and had the core again at `end`.
  void OnYielded(TimePoint start, TimePoint end);

 private:
  const Duration limit_;
  Duration patience_ = kPatienceAlone;
  bool idle_ = false;
  int yields_alone_ = 0;
  TimePoint idle_since_;
  TimePoint last_yield_;
  TimePoint crowded_until_;
  Duration crowded_time_{};
};

}  // namespace gdrpc
