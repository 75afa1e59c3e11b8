#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include <gdrpc/butil/status.h>

namespace gdrpc {

// Runs steps in order on a thread of its own, which starts with the first: an emulated stream.
// Internal and thread-safe. Destroying it waits for its steps, so no step may own it.
class WorkQueue {
 public:
  // Tells whether the steps queued before it was made have ended. It may outlive the queue.
  using Progress = std::function<bool()>;

  WorkQueue();
  ~WorkQueue();

  // Unique in the process.
  uint64_t id() const;

  Status Push(std::function<Status()> step);
  Progress Mark() const;
  bool idle() const;
  // Waits for the steps queued so far.
  void Wait() const;
  // The first failure since the last call.
  Status TakeFailure();

 private:
  struct State;
  const std::shared_ptr<State> state_;
};

}  // namespace gdrpc
