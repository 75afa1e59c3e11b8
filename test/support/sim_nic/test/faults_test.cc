// Each fault does what it says.

#include <chrono>
#include <cstring>
#include <thread>

#include <gdrpc/test/support/sim_nic/test/rig.h>

namespace gdrpc::sim {
namespace {

TEST(SimNicFaults, TheErrorStateFlushesAsEachKindOfNicDoes) {
  CheckedFabric fabric(
      {Nic(), {.flushes_unsignalled = false, .late_receives_need_second_error = true}});
  fabric.Pause();
  for (const int nic : {0, 1}) {
    Pair p({.nic = nic});
    ASSERT_EQ(p.a.Receive(), 0);
    ASSERT_EQ(p.a.Send({}, 0), 0);
    ASSERT_EQ(p.a.Send(), 0);
    ASSERT_EQ(p.a.Modify({.qp_state = IBV_QPS_ERR}), 0);
    EXPECT_EQ(p.a.Poll(), End::Statuses(nic == 0 ? 3 : 2, IBV_WC_WR_FLUSH_ERR));
    ASSERT_EQ(p.a.Send(), 0);
    EXPECT_EQ(p.a.Poll(), kFlushed);
    ASSERT_EQ(p.a.Receive(), 0);
    EXPECT_EQ(p.a.Poll(), nic == 0 ? kFlushed : kNothing);
    ASSERT_EQ(p.a.Modify({.qp_state = IBV_QPS_ERR}), 0);
    EXPECT_EQ(p.a.Poll(), nic == 0 ? kNothing : kFlushed);
  }
}

TEST(SimNicFaults, ADeadNicYieldsNothing) {
  CheckedFabric fabric({Nic(), Nic()});
  Pair p({}, {.nic = 1});
  ASSERT_EQ(p.b.Receive(), 0);
  fabric.KillNic("sim_1");
  EXPECT_EQ(p.b.AsyncEvents(), std::vector{IBV_EVENT_DEVICE_FATAL});
  ASSERT_EQ(p.a.Send(), 0);
  EXPECT_EQ(p.a.Poll(), kRetriesExceeded);
  ASSERT_EQ(p.b.Modify({.qp_state = IBV_QPS_ERR}), 0);
  EXPECT_EQ(p.b.Poll(), kNothing);
}

TEST(SimNicFaults, APeerThatCannotBeReachedExhaustsTheRetries) {
  CheckedFabric fabric({Nic(), Nic(), {.rail = 1}});
  const auto expect_unreachable = [](int nic, const std::function<void(End&)>& cut) {
    Pair p({}, {.nic = nic});
    ASSERT_EQ(p.b.Receive(), 0);
    cut(p.b);
    EXPECT_EQ(p.a.Poll(), kNothing);
    ASSERT_EQ(p.a.Send(), 0);
    EXPECT_EQ(p.a.Poll(), kRetriesExceeded);
  };
  expect_unreachable(2, [](End&) {});
  expect_unreachable(0, [](End& peer) { peer.DestroyQp(); });
  expect_unreachable(0, [&](End& peer) {
    EXPECT_TRUE(fabric.FailQp(peer.qp->qp_num));
    EXPECT_EQ(peer.AsyncEvents(), std::vector{IBV_EVENT_QP_FATAL});
    EXPECT_EQ(peer.Poll(), kFlushed);
  });
  expect_unreachable(1, [&](End& peer) {
    fabric.SetGids("sim_1", {{"198.18.0.2"}});
    EXPECT_EQ(peer.AsyncEvents(), std::vector{IBV_EVENT_GID_CHANGE});
  });
  expect_unreachable(0, [&](End&) { fabric.DropEverything(true); });
}

TEST(SimNicFaults, EndlessRetriesOutlastAFlap) {
  CheckedFabric fabric;
  Pair p;
  fabric.RetryForever(true);
  fabric.SetPortActive("sim_0", false);
  ASSERT_EQ(p.b.Receive(), 0);
  ASSERT_EQ(p.a.Send(), 0);
  EXPECT_EQ(p.a.Poll(), kNothing);
  fabric.SetPortActive("sim_0", true);
  EXPECT_EQ(p.a.Poll(), kSuccess);
  EXPECT_EQ(p.a.AsyncEvents(), (std::vector{IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE}));
}

TEST(SimNicFaults, PausedMessagesArriveOnDemandOldestFirst) {
  CheckedFabric fabric;
  Pair p;
  fabric.Pause(fabric.ExistingQps());
  Pair running;
  ASSERT_EQ(running.b.Receive() + running.a.Send(), 0);
  EXPECT_EQ(running.b.Poll(), kSuccess);
  ASSERT_EQ(p.a.Receive(), 0);
  ASSERT_EQ(p.b.Receive(), 0);
  ASSERT_EQ(p.b.Receive(), 0);
  for (const End* sender : {&p.a, &p.b, &p.a}) ASSERT_EQ(sender->Send({}, 0), 0);
  EXPECT_EQ(fabric.Deliver(2), 2U);
  EXPECT_EQ(p.a.Poll(), kSuccess);
  EXPECT_EQ(p.b.Poll(), kSuccess);
  EXPECT_EQ(fabric.undelivered(), 1U);
  EXPECT_EQ(fabric.posted_receives(), 1U);
  EXPECT_EQ(fabric.DeliverShuffled(5), 1U);
}

TEST(SimNicFaults, HeldCompletionsComeLate) {
  CheckedFabric fabric({Nic(), {.completions_outlive_qp = true}});
  Pair p({}, {.nic = 1});
  fabric.HoldSendCompletions();
  ASSERT_EQ(p.b.Receive(), 0);
  ASSERT_EQ(p.a.Send(), 0);
  EXPECT_EQ(p.b.Poll(), kSuccess);
  EXPECT_EQ(p.a.Poll(), kNothing);
  EXPECT_EQ(fabric.ReleaseHeldCompletions(), 1U);
  EXPECT_EQ(p.a.Poll(), kSuccess);

  fabric.HoldAllCompletions();
  ASSERT_EQ(p.b.Receive(), 0);
  ASSERT_EQ(p.a.Send(), 0);
  p.a.DestroyQp();
  p.b.DestroyQp();
  EXPECT_EQ(p.b.Poll(), kNothing);
  fabric.StopHoldingCompletions();
  EXPECT_EQ(p.a.Poll(), kNothing);
  EXPECT_EQ(p.b.Poll(), kSuccess);
}

TEST(SimNicFaults, ChosenCallsFail) {
  CheckedFabric fabric;
  Pair p;
  fabric.FailCall(Verb::kPostRecv, 2, EIO);
  for (const int error : {0, EIO, 0}) EXPECT_EQ(p.b.Receive(), error);
  fabric.FailCall(Verb::kPollCq, 1, EIO);
  EXPECT_LT(ibv_poll_cq(p.b.cq, 1, &p.b.last), 0);

  fabric.FailInChain(Verb::kPostSend, 2, EAGAIN);
  ibv_send_wr chain[3] = {};
  for (int i = 0; i < 3; ++i) {
    chain[i] = {.next = i < 2 ? &chain[i + 1] : nullptr, .opcode = IBV_WR_SEND};
  }
  ibv_send_wr* bad = nullptr;
  EXPECT_EQ(ibv_post_send(p.a.qp, chain, &bad), EAGAIN);
  EXPECT_EQ(bad, &chain[1]);
  EXPECT_EQ(p.b.Poll(), kSuccess);

  fabric.FailRandomly(Verb::kArmCq, 0.5, EPERM);
  int failures = 0;
  for (int i = 0; i < 100; ++i) failures += ibv_req_notify_cq(p.a.cq, 0) == EPERM ? 1 : 0;
  EXPECT_NEAR(failures, 50, 25);
  EXPECT_EQ(fabric.counters().injected_failures, failures + 3U);
  fabric.StopFailingCalls();
  EXPECT_EQ(ibv_req_notify_cq(p.a.cq, 0), 0);
}

TEST(SimNicFaults, AMessageCanLandJustBeforeTheArming) {
  CheckedFabric fabric;
  for (const bool by_hook : {false, true}) {
    Pair p;
    fabric.DeliverJustBeforeArming(!by_hook);
    if (by_hook) {
      fabric.Pause();
      fabric.BeforeArming([&] { fabric.Resume(); });
    }
    ASSERT_EQ(p.b.Receive(), 0);
    ASSERT_EQ(p.a.Send(), 0);
    EXPECT_EQ(p.b.Poll(), kNothing);
    ASSERT_EQ(ibv_req_notify_cq(p.b.cq, 0), 0);
    EXPECT_FALSE(Readable(p.b.channel->fd));
    EXPECT_EQ(p.b.Poll(), kSuccess);
  }
}

TEST(SimNicFaults, TamperingChangesWhatTheReceiverSees) {
  CheckedFabric fabric;
  Pair p;
  fabric.Tamper([](const QpInfo&, Message& message) {
    ++message.length;
    ++message.immediate;
  });
  p.a.memory[0] = 'x';
  ASSERT_EQ(p.b.Receive({p.b.Span(0, 64)}), 0);
  ASSERT_EQ(p.a.Send({p.a.Span(0, 1)}, 0, 255), 0);
  EXPECT_EQ(p.b.Poll(), kSuccess);
  EXPECT_EQ(p.b.last.byte_len, 2U);
  EXPECT_EQ(be32toh(p.b.last.imm_data), 256U);
  EXPECT_EQ(p.b.memory.substr(0, 3), std::string("x\0.", 3));
}

// Plays both ends of a pair, sleeping on the receiver's channel, with a window of messages in
// flight.
void Stream(uint32_t count) {
  constexpr uint32_t kDepth = 16;
  Pair p({.depth = 2 * kDepth}, {.depth = kDepth});
  fcntl(p.b.channel->fd, F_SETFL, 0);
  uint32_t sent = 0;
  uint32_t acknowledged = 0;
  for (uint32_t received = 0; received < count;) {
    acknowledged += p.a.Poll().size();
    for (; sent - received < kDepth && sent - acknowledged < 2 * kDepth; ++sent) {
      const size_t slot = sent % kDepth * sizeof(sent);
      std::memcpy(&p.a.memory[slot], &sent, sizeof(sent));
      ASSERT_EQ(p.b.Receive({p.b.Span(slot, sizeof(sent))}), 0);
      ASSERT_EQ(p.a.Send({p.a.Span(slot, sizeof(sent))}, IBV_SEND_SIGNALED, sent), 0);
    }
    ASSERT_EQ(ibv_req_notify_cq(p.b.cq, 0), 0);
    const uint32_t before = received;
    for (; ibv_poll_cq(p.b.cq, 1, &p.b.last) == 1; ++received) {
      ASSERT_EQ(be32toh(p.b.last.imm_data), received);
      ASSERT_EQ(std::memcmp(&p.b.memory[received % kDepth * sizeof(sent)], &received, 4), 0);
    }
    if (received != before || received == sent) continue;
    ibv_cq* cq = nullptr;
    void* user = nullptr;
    ASSERT_EQ(VERB(ibv_get_cq_event)(p.b.channel, &cq, &user), 0);
    VERB(ibv_ack_cq_events)(cq, 1);
  }
}

TEST(SimNicFaults, RandomDelaysKeepEachQueuePairInOrder) {
  CheckedFabric fabric;
  fabric.DelayRandomly();
  std::thread other(Stream, 25000);
  Stream(25000);
  other.join();
  EXPECT_GE(fabric.counters().messages, 50000U);
}

}  // namespace
}  // namespace gdrpc::sim
