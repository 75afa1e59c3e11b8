#pragma once

// What the two fake transports share: a byte stream with back-pressure, and the ways to end.

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include <gdrpc/rpc/transport/transport.h>
#include <gdrpc/test/simulation/host.h>

namespace gdrpc::simulation {

class FakeTransport;

// The network between the ends. It outlives them, so events find an end through it.
struct Wire {
  std::array<FakeTransport*, 2> ends{};  // Null once destroyed.
  bool cut = false;                      // Nothing crosses any more, and nobody is told.
  size_t chunk_size = 0;
  size_t depth = 0;
  std::function<void()> on_posted;  // For each chunk, at each end. May be empty.
};

class FakeTransport : public Transport {
 public:
  ~FakeTransport() override { wire_.ends[side_] = nullptr; }

  void Close() final;
  // On the loop.
  void Break(const Status& why) { Fail(why); }
  // What the peer sees when this end's process is killed.
  void HangUp();

 protected:
  FakeTransport(Host& host, Wire& wire, int side, Traits traits);

  // These run `action` on an end, unless it has been destroyed by then.
  template <typename End, typename F>
  static auto IfAlive(End& end, F action) {
    return [slot = &end.wire_.ends[end.side_], action = std::move(action)] {
      if (*slot != nullptr) action(static_cast<End&>(**slot));
    };
  }
  // This one also not once it has closed.
  template <typename End, typename F>
  static void OnLoopOf(End& end, TimePoint when, F action) {
    end.world_.OnLoop(end.host_.process, when,
                      IfAlive(end, [action = std::move(action)](End& alive) {
                        if (!alive.closed_) action(alive);
                      }));
  }
  // Null if nothing can reach it.
  FakeTransport* peer() const { return wire_.cut ? nullptr : wire_.ends[1 - side_]; }

  // Flush is called again when a full stream has room.
  size_t StreamRoom();
  // Appends bytes for the caller to fill.
  std::span<std::byte> Extend(size_t size);
  // Moves up to `most` bytes from the outbox to the stream, and returns how many.
  size_t WriteFrames(size_t most);
  // Sends what has been appended, cut at random places.
  void Transmit();
  virtual void OnBytes(Bytes bytes) = 0;

  // Checks a chunk against the agreed limits, with `outstanding` before it.
  void CheckPost(const IOBuf& chunk, size_t outstanding);
  void NoteChunk(uint32_t tag, size_t length);

  Host& host_;
  World& world_;
  Wire& wire_;
  const int side_;
  bool drained_ = false;

 private:
  void OnPacket(const std::vector<std::byte>& packet);

  const size_t capacity_;
  std::vector<std::byte> unsent_;
  size_t unread_ = 0;
  bool blocked_ = false;
  TimePoint last_packet_;
};

// Separate lanes with delays of their own. Hardware reads and writes posted memory when it likes,
// and goes on until the drain is over.
std::unique_ptr<FakeTransport> NewFakeRdma(Host& host, Wire& wire, int side, size_t in_frame);
// One stream for frames and chunks, which lets go of memory when asked and reaches no GPU.
std::unique_ptr<FakeTransport> NewFakeTcp(Host& host, Wire& wire, int side, size_t in_frame);

}  // namespace gdrpc::simulation
