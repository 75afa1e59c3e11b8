#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include <gdrpc/butil/block.h>
#include <gdrpc/butil/iobuf.h>
#include <gdrpc/rpc/path.h>
#include <gdrpc/rpc/transport/fallback.h>
#include <gdrpc/rpc/wire/frame.h>
#include <gdrpc/rpc/wire/outbox.h>

namespace gdrpc {

enum class Direction { kSend, kReceive };

// Makes regions reachable for one NIC. Thread-safe, and shared by that NIC's connections.
class Registrar {
 public:
  virtual ~Registrar() = default;
  // Whether Register has been tried, whatever came of it. Does not block.
  virtual bool Knows(const Region& region) const = 0;
  // Blocks the first time for a region.
  virtual Status Register(Region& region) = 0;
};

// Whether a transport can use some memory as it is.
struct Reach {
  Fallback fallback = Fallback::kNone;  // Anything else means that it must be staged.
  std::string_view detail;              // Lives as long as the memory and the transport.
  uint32_t max_chunk = 0;               // Of a direct chunk. 0 is no limit.
};

// A connection's two lanes: frames, and bulk chunks. A transport states what it can do and moves
// bytes; all policy is above it. It belongs to one event loop.
class Transport {
 public:
  // Only OnChunksSent may be called from inside a method of the transport, namely Flush. A listener
  // may call any method, but must not destroy the transport before a later task.
  class Listener {
   public:
    // A call or control frame.
    virtual void OnFrame(const Frame& frame) = 0;
    // The oldest `count` posted sends are over.
    virtual void OnChunksSent(size_t /*count*/) {}
    // The oldest posted receive is over. The peer chose `tag` and `length`.
    virtual void OnChunkReceived(uint32_t /*tag*/, size_t /*length*/) {}
    // At most once. The transport has closed itself.
    virtual void OnFailed(const Status& status) = 0;
    // Once, after closing: posted memory is no longer touched.
    virtual void OnDrained() {}

   protected:
    ~Listener() = default;
  };

  struct Traits {
    TransportKind kind;
    std::string nic;
    // Up to this size, a host attachment is quicker in its call's frame than on the bulk lane.
    size_t max_attachment_in_frame;
    // This end's limits for the bulk lane.
    size_t max_chunk_size;
    size_t depth;
    // Null if memory needs no registration.
    std::shared_ptr<Registrar> registrar;
  };

  virtual ~Transport() = default;

  const Traits& traits() const { return traits_; }
  // Takes effect with the next frame. With null, nothing is reported.
  void set_listener(Listener* listener) { listener_ = listener; }
  void set_max_frame_body(size_t size) { reader_.set_max_body(size); }
  Outbox& outbox() { return outbox_; }

  // The block's regions have been through the registrar.
  virtual Reach Classify(const Block& block, Direction direction) const = 0;

  // Each queues one chunk, of which at most `depth` may be outstanding. The caller keeps the memory
  // until the chunk is over. False, with nothing queued, if it has to be staged after all.
  [[nodiscard]] virtual bool PostSend(const IOBuf& chunk, uint32_t tag) = 0;
  [[nodiscard]] virtual bool PostReceive(const IOBuf& chunk) = 0;

  // Ask the transport to let go of the memory of the index-th outstanding chunk now. The chunk is
  // still reported in its turn; a send that has not begun goes out empty, as `aborted_tag`. False
  // where hardware holds the memory.
  [[nodiscard]] virtual bool WithdrawSend(size_t /*index*/, uint32_t /*aborted_tag*/) {
    return false;
  }
  [[nodiscard]] virtual bool WithdrawReceive(size_t /*index*/) { return false; }

  // Starts sending the outbox and the queued chunks, and keeps at it as room appears.
  virtual void Flush() = 0;

  // Drops whatever has not been sent, and leads to OnDrained in bounded time. Idempotent.
  virtual void Close() = 0;

 protected:
  Transport(Traits traits, size_t max_frame_body)
      : traits_(std::move(traits)), reader_(max_frame_body) {}

  // Closes, and tells the listener.
  void Fail(const Status& status) {
    if (closed_) return;
    Close();
    if (listener_ != nullptr) listener_->OnFailed(status);
  }

  // Reports the frames at the front of `input`. Stops after a chunk's header, and returns true with
  // it in `frame`.
  bool DeliverFrames(Bytes& input, Frame& frame) {
    while (!closed_) {
      const FrameReader::Outcome outcome = reader_.Next(input, frame);
      if (outcome == FrameReader::Outcome::kNeedMore) break;
      if (outcome == FrameReader::Outcome::kBroken) {
        Fail(reader_.error());
      } else if (frame.kind == FrameKind::kChunk) {
        return true;
      } else if (frame.kind != FrameKind::kStream && listener_ != nullptr) {
        listener_->OnFrame(frame);
      }
    }
    return false;
  }

  const Traits traits_;
  Listener* listener_ = nullptr;
  Outbox outbox_;
  bool closed_ = false;

 private:
  FrameReader reader_;
};

}  // namespace gdrpc
