#pragma once

#include <cstddef>

#include <gdrpc/butil/iobuf.h>
#include <gdrpc/butil/ring.h>

namespace gdrpc {

// The frames that a connection has yet to send. Only a few have their place on the wire fixed, so
// an urgent frame passes all the rest. Always append whole frames.
class Outbox {
 public:
  // Where to append a frame that keeps its order.
  IOBuf& InOrder() {
    return waiting_.empty() && ready_.size() < kReadyLimit ? ready_ : LastBatch();
  }

  // Where to append a frame that may pass others.
  IOBuf& Urgent() { return ready_; }

  // The next bytes for the wire, ending with a whole frame. The transport pops what it sends.
  IOBuf& Ready() {
    if (!waiting_.empty()) Refill();
    return ready_;
  }

  size_t size() const {
    if (waiting_.empty()) return ready_.size();
    return ready_.size() + sealed_bytes_ + waiting_[waiting_.size() - 1].size();
  }

 private:
  static constexpr size_t kReadyLimit = 256 << 10;
  static constexpr size_t kBatchSize = 64 << 10;

  [[gnu::noinline]] IOBuf& LastBatch() {
    if (waiting_.empty() || waiting_.back().size() >= kBatchSize) {
      if (!waiting_.empty()) sealed_bytes_ += waiting_.back().size();
      waiting_.Push({});
    }
    return waiting_.back();
  }

  [[gnu::noinline]] void Refill() {
    while (!waiting_.empty() && ready_.size() < kReadyLimit) {
      if (waiting_.size() > 1) sealed_bytes_ -= waiting_.front().size();
      ready_.append(waiting_.Pop());
    }
  }

  IOBuf ready_;
  Ring<IOBuf> waiting_;
  size_t sealed_bytes_ = 0;  // In all of waiting_ but the last.
};

}  // namespace gdrpc
