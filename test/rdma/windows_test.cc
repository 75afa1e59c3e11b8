#include <deque>
#include <random>

#include <gtest/gtest.h>

#include <gdrpc/rdma/windows.h>

namespace gdrpc::rdma {
namespace {

// One end's windows, with a model of the queues that they guard.
struct End {
  struct Message {
    bool data;
    uint32_t credits;
  };

  End(uint32_t own_depth, uint32_t peer_depth)
      : depth(own_depth),
        send(WindowSize(own_depth, peer_depth)),
        receive(WindowSize(peer_depth, own_depth)),
        posted_receives(own_depth) {}

  void Repost() {
    if (const uint32_t due = receive.RepostsDue()) {
      posted_receives += due;
      receive.OnReposted();
      ASSERT_LE(posted_receives, depth);
    }
  }

  // The message arrives at once, which is the worst case for the peer's receive queue.
  void Post(End& peer, bool data) {
    Repost();
    send_queue.push_back(data ? send.TakeForData() : send.TakeForAck());
    ASSERT_LE(send_queue.size(), depth) << "the send queue overflowed";
    ASSERT_NE(peer.posted_receives--, 0) << "receiver not ready";
    peer.arrived.push_back({data, receive.TakeCredits()});
  }

  // Does one kind of thing, if it can be done.
  bool Step(End& peer, unsigned kind) {
    if (kind == 0) {
      if (unsent == 0 || !send.CanSendData()) return false;
      --unsent;
      Post(peer, true);
    } else if (kind == 1) {
      if (arrived.empty()) return false;
      const Message message = arrived.front();
      arrived.pop_front();
      EXPECT_FALSE(message.data && receive.exhausted());
      EXPECT_TRUE(send.OnCredits(message.credits, 0));
      message.data ? receive.OnDataRead() : receive.OnAckRead();
      received += message.data ? 1 : 0;
    } else if (kind == 2) {
      auto signalled = send_queue.begin();
      while (signalled != send_queue.end() && *signalled == SendWindow::kUnsignalled) ++signalled;
      if (signalled == send_queue.end()) return false;
      send.OnCompleted(*signalled);
      send_queue.erase(send_queue.begin(), signalled + 1);
    } else {
      const bool reposts = receive.RepostsDue() != 0;
      Repost();
      if (!receive.AckDue() || !send.CanSendAck()) return reposts;
      Post(peer, false);
    }
    return true;
  }

  uint32_t depth;
  SendWindow send;
  ReceiveWindow receive;
  uint32_t posted_receives;
  std::deque<SendWindow::Receipt> send_queue;
  std::deque<Message> arrived;
  size_t unsent = 0;
  size_t received = 0;
};

// Each seed starves some kinds of event, which then happen only when nothing else can.
TEST(WindowsTest, NoOrderOfEventsOverflowsOrStalls) {
  constexpr uint32_t kDepths[] = {4, 5, 16, 17, 64};
  for (unsigned seed = 0; seed < 512 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const uint32_t depths[] = {kDepths[random() % 5], kDepths[random() % 5]};
    End ends[] = {End(depths[0], depths[1]), End(depths[1], depths[0])};
    const size_t counts[] = {300, seed < 256 ? 300U : 0U};
    ends[0].unsent = counts[0];
    ends[1].unsent = counts[1];
    const auto step = [&](unsigned event) {
      return ends[event % 2].Step(ends[1 - event % 2], event / 2);
    };
    for (bool moved = true; moved && !HasFailure();) {
      moved = false;
      for (int tries = 0; tries < 8 && !moved; ++tries) {
        const unsigned event = random() % 8;
        moved = (seed >> event & 1) == 0 && step(event);
      }
      for (unsigned i = 0, first = random() % 8; i < 8 && !moved; ++i)
        moved = step((first + i) % 8);
    }
    EXPECT_EQ(ends[1].received, counts[0]);
    EXPECT_EQ(ends[0].received, counts[1]);
  }
}

TEST(WindowsTest, AcksAtBrpcsThreshold) {
  ReceiveWindow window(WindowSize(128, 128));
  int messages = 0;
  for (; !window.AckDue(); ++messages) {
    window.OnDataRead();
    if (window.RepostsDue() != 0) window.OnReposted();
  }
  EXPECT_EQ(messages, 63);  // More than half of 125.
  EXPECT_EQ(window.TakeCredits(), 63);
}

TEST(WindowsTest, ReportsCreditsOnlyAfterReposting) {
  ReceiveWindow window(61);
  window.OnDataRead();
  window.OnAckRead();
  EXPECT_EQ(window.TakeCredits(), 0);
  EXPECT_EQ(window.RepostsDue(), 2);
  window.OnReposted();
  EXPECT_EQ(window.TakeCredits(), 1);
}

// The peer returns credits for messages that were never sent, or have not left yet.
TEST(WindowsTest, W6_RefusesExcessCredits) {
  SendWindow window(13);
  EXPECT_FALSE(window.OnCredits(1, 0));
  window.TakeForData();
  window.TakeForData();
  EXPECT_FALSE(window.OnCredits(UINT32_MAX, 0));
  EXPECT_FALSE(window.OnCredits(2, 1));
  EXPECT_TRUE(window.OnCredits(2, 0));
}

}  // namespace
}  // namespace gdrpc::rdma
