#pragma once

// A seeded simulation of one connection. The real ClientConnection and ServerConnection run on one
// thread against a virtual clock, and everything around them is a fake that draws on the seed.

#include <cstdint>
#include <string>
#include <string_view>

namespace gdrpc::simulation {

// What the schedules are meant to reach.
// clang-format off
#define GDRPC_SIM_COUNTERS(X) \
  X(schedules) X(rdma_schedules) X(tcp_schedules) X(stock_schedules) \
  X(calls) X(successes) X(direct_successes) X(bulk_messages) X(checked_bytes) \
  X(cancels) X(cancels_mid_request) X(cancels_mid_reply) X(deadlines) X(successes_beside_a_cancel) \
  X(placements) X(placement_failures) X(rejections) X(size_mismatches) X(staging_refusals) \
  X(handler_errors) X(oversized) X(overcrowded) X(handlers_known_not_run) X(injected_failures) \
  X(chunks) X(aborted_chunks) X(withdrawn_chunks) X(refused_chunks) X(page_lists) X(staged_bytes) \
  X(replies_before_completions) X(writes_while_draining) X(hidden_writes) X(flushes) X(fences) \
  X(failed_registrations) X(full_landing_pools) X(full_staging_pools) \
  X(freezes) X(deaths) X(transport_failures) X(server_drains) X(grace_expiries) \
  X(successes_with_no_deadline) X(stalled_requests)
// clang-format on

struct Coverage {
#define GDRPC_SIM_FIELD(name) uint64_t name = 0;
  GDRPC_SIM_COUNTERS(GDRPC_SIM_FIELD)
#undef GDRPC_SIM_FIELD

  // Calls `visit` with each counter's name and value.
  template <typename F>
  void ForEach(F visit) const {
#define GDRPC_SIM_VISIT(name) visit(std::string_view(#name), name);
    GDRPC_SIM_COUNTERS(GDRPC_SIM_VISIT)
#undef GDRPC_SIM_VISIT
  }

  bool operator==(const Coverage&) const = default;
};

// Returns the first broken promise, or nothing. With `trace`, it prints each step to stderr.
std::string RunSchedule(uint64_t seed, bool trace, Coverage& coverage);

}  // namespace gdrpc::simulation
