#include <algorithm>
#include <cstring>

#include <gdrpc/test/support/sim_nic/verbs.h>
#include <gdrpc/test/support/sim_nic/world.h>

namespace gdrpc::sim::verbs {
namespace {

void ScatterFromEntry(World& world, const Completion& completion) {
  size_t done = 0;
  for (const ibv_sge& sge : completion.tiny_destination) {
    const size_t size = std::min<size_t>(sge.length, completion.wc.byte_len - done);
    if (size == 0) continue;
    if (world.DeviceAt(sge.addr)) {
      world.Violation("scatter-to-CQE on QP {} makes the CPU write {} bytes of device memory",
                      completion.wc.qp_num, size);
    } else {
      std::memcpy(reinterpret_cast<void*>(sge.addr), completion.tiny.data() + done, size);
    }
    done += size;
  }
}

void FreeSlots(const Completion& completion) {
  if (completion.qp == nullptr) return;
  if (completion.send_number != 0) {
    completion.qp->sends_freed = completion.send_number;
  } else {
    --completion.qp->receive_slots_taken;
  }
}

}  // namespace

ibv_comp_channel* CreateChannel(ibv_context* context) {
  NicState& nic = NicOf(context);
  const std::lock_guard lock(nic.world->mutex);
  if (const int error = nic.world->InjectedError(Verb::kCreateChannel, &nic)) {
    return NullWithErrno(error);
  }
  auto channel = std::make_unique<Channel>();
  channel->context = context;
  channel->fd = channel->events.fd();
  if (channel->fd < 0) return NullWithErrno(EMFILE);
  ++ContextOf(context).children;
  ++nic.live.channels;
  return channel.release();
}

int DestroyChannel(ibv_comp_channel* channel) {
  NicState& nic = NicOf(channel->context);
  const std::lock_guard lock(nic.world->mutex);
  if (channel->refcnt > 0) {
    return nic.world->Refuse(EBUSY, "completion channel destroyed while {} queues use it",
                             channel->refcnt);
  }
  --ContextOf(channel->context).children;
  --nic.live.channels;
  delete static_cast<Channel*>(channel);
  return 0;
}

ibv_cq* CreateCq(ibv_context* context, int entries, void* user, ibv_comp_channel* channel,
                 int vector) {
  NicState& nic = NicOf(context);
  World& world = *nic.world;
  const std::lock_guard lock(world.mutex);
  if (const int error = world.InjectedError(Verb::kCreateCq, &nic)) return NullWithErrno(error);
  if (entries < 1 || static_cast<uint32_t>(entries) > nic.config.max_cqe) {
    return NullWithErrno(world.Refuse(EINVAL, "completion queue of {} entries; max_cqe is {}",
                                      entries, nic.config.max_cqe));
  }
  if (vector < 0 || vector >= context->num_comp_vectors) {
    return NullWithErrno(world.Refuse(EINVAL, "there is no completion vector {}", vector));
  }
  if (channel != nullptr && channel->context != context) {
    return NullWithErrno(world.Refuse(EINVAL, "the completion channel is of another context"));
  }
  auto* cq = new Cq();
  cq->context = context;
  cq->channel = channel;
  cq->cq_context = user;
  cq->cqe = entries;
  if (channel != nullptr) ++channel->refcnt;
  ++ContextOf(context).children;
  ++nic.live.cqs;
  return cq;
}

int DestroyCq(ibv_cq* handle) {
  auto* cq = static_cast<Cq*>(handle);
  Context& context = ContextOf(cq->context);
  World& world = *context.world;
  const std::lock_guard lock(world.mutex);
  if (cq->qps > 0) return world.Refuse(EBUSY, "completion queue destroyed while a QP uses it");
  if (cq->unacked_events != 0 || cq->unacked_async_events != 0) {
    world.Violation("destroying a completion queue with {} unacknowledged events blocks for ever",
                    cq->unacked_events + cq->unacked_async_events);
  }
  if (cq->channel != nullptr) {
    static_cast<Channel*>(cq->channel)->events.RemoveIf([&](const Cq* of) { return of == cq; });
    --cq->channel->refcnt;
  }
  context.events.RemoveIf([&](const ibv_async_event& event) {
    return event.event_type == IBV_EVENT_CQ_ERR && event.element.cq == cq;
  });
  world.wire.Forget(*cq);
  --context.children;
  --context.nic->live.cqs;
  delete cq;
  return 0;
}

int PollCq(ibv_cq* handle, int limit, ibv_wc* completions) {
  auto& cq = *static_cast<Cq*>(handle);
  World& world = WorldOf(cq.context);
  const std::chrono::milliseconds wait = world.poll_wait;
  if (!cq.worth_polling && !world.polls_may_fail && wait.count() == 0) return 0;
  std::unique_lock lock(world.mutex);
  if (wait.count() != 0) world.completed.wait_for(lock, wait, [&] { return !cq.entries.empty(); });
  if (const int error = world.InjectedError(Verb::kPollCq, &NicOf(cq.context))) return -error;
  if (cq.overrun) return -EOVERFLOW;
  int count = 0;
  for (; count < limit && !cq.entries.empty(); ++count) {
    const Completion& completion = cq.entries.front();
    ScatterFromEntry(world, completion);
    FreeSlots(completion);
    completions[count] = completion.wc;
    cq.entries.pop_front();
  }
  cq.worth_polling = !cq.entries.empty();
  return count;
}

int ArmCq(ibv_cq* handle, int solicited_only) {
  auto& cq = *static_cast<Cq*>(handle);
  NicState& nic = NicOf(cq.context);
  World& world = *nic.world;
  std::unique_lock lock(world.mutex);
  if (const int error = world.InjectedError(Verb::kArmCq, &nic)) return error;
  if (const std::function<void()> hook = world.before_arming) {
    lock.unlock();
    hook();
    lock.lock();
  }
  if (world.wire.rules.deliver_at_arming) {
    cq.about_to_arm = true;
    world.wire.SettleNow();
    cq.about_to_arm = false;
  }
  cq.arming = std::max(cq.arming, solicited_only != 0 ? Cq::Arming::kSolicited : Cq::Arming::kAll);
  ++nic.counters.armings;
  return 0;
}

int GetCqEvent(ibv_comp_channel* channel, ibv_cq** cq, void** user) {
  std::unique_lock lock(WorldOf(channel->context).mutex);
  const std::optional<Cq*> next = static_cast<Channel*>(channel)->events.Take(lock);
  if (!next) return -1;
  ++(*next)->unacked_events;
  *cq = *next;
  *user = (*next)->cq_context;
  return 0;
}

void AckCqEvents(ibv_cq* handle, unsigned count) {
  auto& cq = *static_cast<Cq*>(handle);
  World& world = WorldOf(cq.context);
  const std::lock_guard lock(world.mutex);
  if (count > cq.unacked_events) {
    world.Violation("{} events acknowledged, of {} received", count, cq.unacked_events);
  }
  cq.unacked_events -= std::min<int64_t>(count, cq.unacked_events);
}

}  // namespace gdrpc::sim::verbs
