#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <optional>
#include <vector>

#include <gdrpc/test/support/sim_nic/objects.h>

namespace gdrpc::sim {

inline bool Chooses(const QpFilter& filter, const QpInfo& info) { return !filter || filter(info); }

// Decides when messages and completions move; delivery.h says what a move does. Hold the world's
// lock for everything but RunDelays.
class Wire {
 public:
  // Call Settle after a change.
  struct Rules {
    std::optional<QpFilter> paused;
    std::optional<QpFilter> held;
    bool hold_receives = false;
    bool deliver_at_arming = false;
    bool drop_everything = false;
    bool retry_forever = false;
    std::optional<std::chrono::microseconds> longest_delay;
    std::function<void(const QpInfo&, Message&)> tamper;
  };

  explicit Wire(World& world) : world_(world) {}

  // Notes that the queue pair has sends or completions waiting.
  void MarkBusy(Qp& qp);
  // Moves all that the rules let move, or has the delaying thread do so.
  void Settle();
  // Settles on this thread, even under random delays.
  void SettleNow();
  size_t Deliver(size_t count, const QpFilter& senders, bool shuffled);
  size_t ReleaseHeld();
  void Forget(Qp& qp, bool keep_completions);
  void Forget(const Cq& cq);

  // The body of the delaying thread, which ends when `rules.longest_delay` is cleared.
  void RunDelays();
  void StopDelays();

  Rules rules;

 private:
  bool MayDeliver(const Qp& qp);
  bool Holds(const QpInfo& info, bool receive) const;
  bool Publish(Qp& qp, size_t limit);
  void PublishAll();
  // Gives each busy queue pair one turn, as long as `turn` says. True if anything moved.
  template <typename Turn>
  bool Round(Turn turn);

  World& world_;
  std::vector<Qp*> busy_;
  std::vector<Completion> orphans_;  // Held, and of destroyed queue pairs.
  std::condition_variable work_;
};

}  // namespace gdrpc::sim
