#pragma once

// The same work as gdrpc's benchmarks, with no protocol: one polling thread at each end.

#include <sched.h>

#include <chrono>
#include <cstddef>
#include <functional>

#include <gdrpc/butil/status.h>

#include "../echo_meter.h"
#include "memory.h"

namespace gdrpc::bench {

class BareSocket;

// Each message is copied once in each direction, by the end that receives it.
Status EchoByMemcpy(const EchoShape& shape);
Status JobByMemcpy(const JobShape& shape, Clock::duration duration);

// The server returns a message once it has all of it.
Status EchoBySocket(BareSocket& socket, const EchoShape& shape);
Status ServeEcho(BareSocket& socket, const EchoShape& shape);

Status JobBySocket(BareSocket& socket, const JobShape& shape, Clock::duration duration);
Status ServeJob(BareSocket& socket, const JobShape& shape);

// Runs `round` once untimed, and then for `duration`. Prints a line of JSON if `check` passes.
Status MeasureJob(const JobShape& shape, Clock::duration duration,
                  const std::function<Status()>& round, const std::function<Status()>& check);

// Lets two polling ends make progress when they share a core.
class Patience {
 public:
  explicit Patience(int polls) : polls_(polls) {}
  void Polled(bool progress) {
    idle_ = progress ? 0 : idle_ + 1;
    if (idle_ < polls_) return;
    idle_ = 0;
    sched_yield();
  }

 private:
  const int polls_;
  int idle_ = 0;
};

}  // namespace gdrpc::bench
