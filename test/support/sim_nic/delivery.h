#pragma once

// What happens when a message, a failure or a completion takes effect. Hold the world's lock, and
// settle its wire afterwards.

#include <gdrpc/test/support/sim_nic/objects.h>

namespace gdrpc::sim {

// Delivers or fails the queue pair's oldest send. False if that has to wait.
bool DeliverOne(World& world, Qp& sender);

// Moves the queue pair to the error state and flushes both its queues.
void EnterError(World& world, Qp& qp);
void FlushSends(World& world, Qp& qp);
void FlushReceives(World& world, Qp& qp);

// Puts the completion in its queue, with an event if that is armed for it.
void PushCompletion(World& world, Completion completion);

}  // namespace gdrpc::sim
