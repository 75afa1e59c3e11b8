#pragma once

// Chance, time and the verdict of one schedule.

#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <queue>
#include <string>
#include <vector>

#include <fmt/core.h>

#include <gdrpc/butil/scheduler.h>
#include <gdrpc/butil/status.h>
#include <gdrpc/test/simulation/schedule.h>

namespace gdrpc::simulation {

// SplitMix64. The standard distributions would give other schedules with another library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) { state_ = Next(); }

  uint64_t Next() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }
  // `bound` is below 2^32.
  size_t Below(size_t bound) { return (Next() >> 32) * bound >> 32; }
  size_t Between(size_t least, size_t most) { return least + Below(most - least + 1); }
  // Never, for 0.
  bool OneIn(size_t n) { return n != 0 && Below(n) == 0; }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }
  Duration UpTo(Duration most) { return Duration(Below(most.count() + 1)); }

 private:
  uint64_t state_;
};

// Each has its own pace in a schedule, so that any of them can be the one that lags.
enum class Step { kTurn, kMessage, kDma, kBulk, kCompletion, kGpu, kChore, kUser, kDrain, kCount };
inline constexpr Duration kLongestStep = std::chrono::milliseconds(1);

// One end's threads. While it is frozen none of them runs, but its NIC does.
class Process {
 public:
  struct Loop : Scheduler {
    using Scheduler::set_now;
  };

  const std::shared_ptr<Loop> loop = std::make_shared<Loop>();

  bool frozen() const { return frozen_; }
  TimePoint last_thaw() const { return last_thaw_; }

 private:
  friend class World;

  bool frozen_ = false;
  TimePoint last_thaw_;
  TimePoint next_turn_ = TimePoint::max();
  std::vector<size_t> overdue_;
};

class World {
 public:
  using Action = std::function<void()>;

  World(uint64_t seed, bool trace, Coverage& coverage);

  Random random;
  Coverage& count;
  std::array<Process, 2> processes;

  TimePoint now() const { return now_; }
  // When a step that starts now ends.
  TimePoint After(Step step);
  // The same, for steps that keep their order. `last` is the end of the one before.
  TimePoint InOrder(Step step, TimePoint& last) { return last = std::max(last, After(step)); }
  // A delay of the size at which this schedule's calls make progress.
  Duration SomeTime();

  // Actions for the same moment run in the order in which they were added.
  void InHardware(TimePoint when, Action action) { Add(when, {nullptr, false, std::move(action)}); }
  void OnThread(Process& process, TimePoint when, Action action) {
    Add(when, {&process, false, std::move(action)});
  }
  void OnLoop(Process& process, TimePoint when, Action action) {
    Add(when, {&process, true, std::move(action)});
  }

  void Freeze(Process& process) { process.frozen_ = true; }
  void Thaw(Process& process);

  // Until nothing more can happen, or a promise is broken.
  void Run();

  // Whether an operation that is allowed to fail does.
  bool Mishap() { return random.OneIn(mishap_odds_); }
  // A failure with a text of its own, which may be blamed for one call's end.
  Status Inject(Code code, std::string_view what);
  // The same, where the library words the failure.
  void Excuse(std::string text);
  // Uses up an excuse that `status` names.
  bool IsExcused(const Status& status);

  template <typename... Args>
  void Trace(fmt::format_string<Args...> format, Args&&... args) {
    if (tracing_) Print(fmt::vformat(format, fmt::make_format_args(args...)));
  }
  template <typename... Args>
  void Check(bool holds, fmt::format_string<Args...> format, Args&&... args) {
    if (!holds) Violate(format, fmt::make_format_args(args...));
  }
  const std::string& violation() const { return violation_; }

 private:
  struct Event {
    Process* process;
    bool on_loop;
    Action action;
  };
  using Due = std::pair<TimePoint, size_t>;

  void Add(TimePoint when, Event event);
  void Fire(size_t index);
  bool Advance();
  void Print(std::string_view text) const;
  [[gnu::cold]] void Violate(fmt::string_view format, fmt::format_args args);

  const bool tracing_;
  TimePoint now_;
  std::array<Duration, static_cast<size_t>(Step::kCount)> paces_;
  Duration total_pace_{};
  size_t mishap_odds_;
  std::vector<Event> events_;
  std::priority_queue<Due, std::vector<Due>, std::greater<>> due_;
  std::vector<std::string> excuses_;
  size_t injected_ = 0;
  std::string violation_;
};

}  // namespace gdrpc::simulation
