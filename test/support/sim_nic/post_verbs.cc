#include <span>

#include <gdrpc/test/support/sim_nic/delivery.h>
#include <gdrpc/test/support/sim_nic/payload.h>
#include <gdrpc/test/support/sim_nic/verbs.h>
#include <gdrpc/test/support/sim_nic/world.h>

namespace gdrpc::sim::verbs {
namespace {

// Hardware finds these mistakes only when it uses the request. They are recorded at the post, so
// that a request that is never used does not hide one.
void CheckMemory(World& world, const Qp& qp, std::span<const ibv_sge> sges, bool receive) {
  const std::string_view kind = receive ? "receive" : "send";
  std::vector<Piece> pieces;
  if (const std::string problem = Resolve(qp, sges, receive, pieces); !problem.empty()) {
    world.Violation("{} on QP {}: {}", kind, qp.qp_num, problem);
  } else if (pieces.size() != sges.size()) {
    world.Violation("{} on QP {}: an SGE of length 0 means 2 GiB on some NICs", kind, qp.qp_num);
  }
}

int CopyInline(World& world, const Qp& qp, std::span<const ibv_sge> sges, SendRequest& send) {
  if (send.length > qp.attributes.cap.max_inline_data) {
    return world.Refuse(ENOMEM, "inline send of {} bytes on QP {}, which has room for {}",
                        send.length, qp.qp_num, qp.attributes.cap.max_inline_data);
  }
  for (const ibv_sge& sge : sges) {
    if (world.DeviceAt(sge.addr)) {
      return world.Refuse(EFAULT, "inline send on QP {} makes the CPU read device memory",
                          qp.qp_num);
    }
    const auto* bytes = reinterpret_cast<const std::byte*>(sge.addr);
    send.inline_bytes.insert(send.inline_bytes.end(), bytes, bytes + sge.length);
  }
  return 0;
}

int Accept(World& world, Qp& qp, const ibv_send_wr& request) {
  const ibv_qp_cap& cap = qp.attributes.cap;
  if (qp.attributes.qp_state != IBV_QPS_RTS && !qp.info.failed) {
    return world.Refuse(ENOMEM, "send on QP {} before it reached RTS", qp.qp_num);
  }
  if (qp.sends_posted - qp.sends_freed >= cap.max_send_wr) {
    return world.Refuse(ENOMEM, "send queue overflow on QP {}: all {} slots await a poll",
                        qp.qp_num, cap.max_send_wr);
  }
  if (static_cast<uint32_t>(request.num_sge) > cap.max_send_sge) {
    return world.Refuse(ENOMEM, "send of {} SGEs on QP {}, which takes {}", request.num_sge,
                        qp.qp_num, cap.max_send_sge);
  }
  if (request.opcode != IBV_WR_SEND && request.opcode != IBV_WR_SEND_WITH_IMM) {
    world.Violation("opcode {} on QP {} needs remote access", static_cast<int>(request.opcode),
                    qp.qp_num);
  }

  const std::span<const ibv_sge> sges(request.sg_list, request.num_sge);
  SendRequest send;
  for (const ibv_sge& sge : sges) send.length += sge.length;
  if (send.length > qp.nic->config.max_msg_sz) {
    world.Violation("send of {} bytes on QP {}; max_msg_sz is {}", send.length, qp.qp_num,
                    qp.nic->config.max_msg_sz);
  }
  Counters& counters = qp.nic->counters;
  if ((request.send_flags & IBV_SEND_INLINE) != 0) {
    if (const int error = CopyInline(world, qp, sges, send)) return error;
    ++counters.inline_sends;
  } else {
    CheckMemory(world, qp, sges, false);
    send.sges.assign(sges.begin(), sges.end());
  }
  send.wr_id = request.wr_id;
  send.number = ++qp.sends_posted;
  send.posted_at = ++world.sends_posted;
  send.opcode = request.opcode;
  send.immediate = request.imm_data;
  send.signalled = qp.signal_all || (request.send_flags & IBV_SEND_SIGNALED) != 0;
  send.solicited = (request.send_flags & IBV_SEND_SOLICITED) != 0;
  ++counters.send_requests;
  if (send.signalled) ++counters.signalled_sends;
  if (send.length == 0 && send.opcode == IBV_WR_SEND_WITH_IMM) ++counters.pure_acks;
  qp.sends.push_back(std::move(send));
  world.wire.MarkBusy(qp);
  if (qp.info.failed) FlushSends(world, qp);
  return 0;
}

int Accept(World& world, Qp& qp, const ibv_recv_wr& request) {
  const ibv_qp_cap& cap = qp.attributes.cap;
  if (qp.attributes.qp_state == IBV_QPS_RESET) {
    return world.Refuse(EINVAL, "receive on QP {} before it reached INIT", qp.qp_num);
  }
  if (qp.receive_slots_taken >= cap.max_recv_wr) {
    return world.Refuse(ENOMEM, "receive queue overflow on QP {}: all {} slots are taken",
                        qp.qp_num, cap.max_recv_wr);
  }
  if (static_cast<uint32_t>(request.num_sge) > cap.max_recv_sge) {
    return world.Refuse(EINVAL, "receive of {} SGEs on QP {}, which takes {}", request.num_sge,
                        qp.qp_num, cap.max_recv_sge);
  }
  const std::span<const ibv_sge> sges(request.sg_list, request.num_sge);
  CheckMemory(world, qp, sges, true);
  qp.receives.push_back({request.wr_id, {sges.begin(), sges.end()}});
  ++qp.receive_slots_taken;
  ++qp.nic->counters.recv_requests;
  if (qp.info.failed && !qp.nic->config.late_receives_need_second_error) FlushReceives(world, qp);
  return 0;
}

template <typename Request>
int Post(Verb verb, uint64_t Counters::*doorbells, ibv_qp* handle, Request* chain, Request** bad) {
  auto& qp = *static_cast<Qp*>(handle);
  World& world = *qp.nic->world;
  const std::lock_guard lock(world.mutex);
  ++(qp.nic->counters.*doorbells);
  int error = 0;
  for (uint64_t position = 1; chain != nullptr && error == 0; chain = chain->next, ++position) {
    error = world.InjectedError(verb, qp.nic, position);
    if (error == 0) error = Accept(world, qp, *chain);
    if (error != 0) *bad = chain;
  }
  world.wire.Settle();
  return error;
}

}  // namespace

int PostSend(ibv_qp* qp, ibv_send_wr* chain, ibv_send_wr** bad) {
  return Post(Verb::kPostSend, &Counters::send_doorbells, qp, chain, bad);
}

int PostRecv(ibv_qp* qp, ibv_recv_wr* chain, ibv_recv_wr** bad) {
  return Post(Verb::kPostRecv, &Counters::recv_doorbells, qp, chain, bad);
}

}  // namespace gdrpc::sim::verbs
