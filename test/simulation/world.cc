#include <algorithm>

#include <gdrpc/test/simulation/world.h>

namespace gdrpc::simulation {
namespace {

constexpr int kOutlier = 5;
constexpr size_t kMostSteps = 2'000'000;

}  // namespace

World::World(uint64_t seed, bool trace, Coverage& coverage)
    : random(seed), count(coverage), tracing_(trace) {
  constexpr Duration kSlow = kLongestStep / kOutlier;
  for (Duration& pace : paces_) pace = random.Pick({Duration(), kSlow / 100, kSlow / 10, kSlow});
  paces_[static_cast<size_t>(Step::kTurn)] /= 10;
  for (const Duration pace : paces_) total_pace_ += pace;
  mishap_odds_ = random.Pick<size_t>({0, 0, 0, 8, 40});
  events_.reserve(512);
}

TimePoint World::After(Step step) {
  const Duration pace = paces_[static_cast<size_t>(step)];
  return now_ + random.UpTo(random.OneIn(16) ? kOutlier * pace : pace);
}

Duration World::SomeTime() { return random.UpTo(total_pace_ * random.Pick({1, 2, 6}) / 2); }

void World::Add(TimePoint when, Event event) {
  due_.emplace(when, events_.size());
  events_.push_back(std::move(event));
}

void World::Fire(size_t index) {
  Process* process = events_[index].process;
  if (process != nullptr && process->frozen_) return process->overdue_.push_back(index);
  const Action action = std::exchange(events_[index].action, nullptr);
  if (process == nullptr || !events_[index].on_loop) return action();
  const Scheduler::Scope scope(*process->loop);
  process->loop->set_now(now_);
  action();
}

void World::Thaw(Process& process) {
  if (!std::exchange(process.frozen_, false)) return;
  process.last_thaw_ = now_;
  // An event loop may see either its timers or its input first.
  if (random.OneIn(2)) process.loop->RunDue(now_);
  for (const size_t index : std::exchange(process.overdue_, {})) Fire(index);
}

bool World::Advance() {
  TimePoint next = due_.empty() ? TimePoint::max() : due_.top().first;
  Process* turn = nullptr;
  for (Process& process : processes) {
    if (process.frozen_) continue;
    if (process.next_turn_ == TimePoint::max() && process.loop->HasTasks()) {
      process.next_turn_ = After(Step::kTurn);
    }
    const TimePoint when = std::max(now_, std::min(process.next_turn_, process.loop->NextTimer()));
    if (when < next || (when == next && random.OneIn(2))) {
      next = when;
      turn = &process;
    }
  }
  if (next == TimePoint::max()) return false;
  now_ = next;
  if (turn != nullptr) {
    turn->next_turn_ = TimePoint::max();
    turn->loop->RunDue(now_);
  } else {
    const size_t index = due_.top().second;
    due_.pop();
    Fire(index);
  }
  return true;
}

void World::Run() {
  for (size_t steps = 0; violation_.empty() && Advance(); ++steps) {
    Check(steps < kMostSteps, "the schedule never comes to rest");
  }
}

Status World::Inject(Code code, std::string_view what) {
  std::string text = fmt::format("{} (mishap {})", what, ++injected_);
  Excuse(text);
  return {code, std::move(text)};
}

void World::Excuse(std::string text) {
  Trace("injected: {}", text);
  excuses_.push_back(std::move(text));
}

bool World::IsExcused(const Status& status) {
  const auto found = std::find_if(excuses_.begin(), excuses_.end(), [&](const std::string& text) {
    return status.message().find(text) != std::string_view::npos;
  });
  if (found == excuses_.end()) return false;
  excuses_.erase(found);
  ++count.injected_failures;
  return true;
}

void World::Print(std::string_view text) const {
  fmt::print(stderr, "{:12.3f} us  {}\n",
             static_cast<double>(now_.time_since_epoch().count()) / 1e3, text);
}

void World::Violate(fmt::string_view format, fmt::format_args args) {
  if (!violation_.empty()) return;
  violation_ = fmt::vformat(format, args);
  Trace("VIOLATION: {}", violation_);
}

}  // namespace gdrpc::simulation
