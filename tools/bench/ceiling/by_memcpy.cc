#include <atomic>
#include <cstring>
#include <thread>

#include "ceilings.h"

namespace gdrpc::bench {
namespace {

// Messages that one thread writes and another reads. A message's last stamp says that it is whole,
// so a small one costs a single cache line.
class Mailboxes {
 public:
  static Result<Mailboxes> Allocate(const EchoShape& shape) {
    constexpr size_t kCacheLine = 64;
    Mailboxes boxes;
    boxes.body_size_ = shape.size - kStampSize;
    boxes.stride_ = (shape.size + kCacheLine - 1) / kCacheLine * kCacheLine;
    GDRPC_ASSIGN_OR_RETURN(boxes.memory_, WrittenBuffer(shape.depth * boxes.stride_));
    return boxes;
  }

  std::byte* body(size_t slot) const { return &memory_[slot * stride_]; }
  size_t body_size() const { return body_size_; }

  void Publish(size_t slot, uint64_t number) const {
    LastStamp(slot).store(number, std::memory_order_release);
  }

  // False if `stop` came first.
  bool Await(size_t slot, uint64_t number, const std::atomic<bool>& stop) const {
    for (Patience patience(1 << 14); LastStamp(slot).load(std::memory_order_acquire) != number;) {
      if (stop.load(std::memory_order_relaxed)) return false;
      patience.Polled(false);
    }
    return true;
  }

 private:
  std::atomic_ref<uint64_t> LastStamp(size_t slot) const {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(body(slot) + body_size_));
  }

  Buffer memory_;
  size_t body_size_ = 0;
  size_t stride_ = 0;
};

}  // namespace

// Two threads see the same caches as two processes that share memory.
Status EchoByMemcpy(const EchoShape& shape) {
  GDRPC_ASSIGN_OR_RETURN(const Mailboxes requests, Mailboxes::Allocate(shape));
  GDRPC_ASSIGN_OR_RETURN(const Mailboxes replies, Mailboxes::Allocate(shape));
  GDRPC_ASSIGN_OR_RETURN(const Mailboxes landed, Mailboxes::Allocate(shape));
  const auto next = [depth = shape.depth](size_t slot) { return slot + 1 == depth ? 0 : slot + 1; };
  const auto stop = std::make_unique<std::atomic<bool>>(false);

  std::thread server([&requests, &replies, &stop = *stop, next] {
    for (size_t number = 0, slot = 0; requests.Await(slot, number, stop); slot = next(slot)) {
      std::memcpy(replies.body(slot), requests.body(slot), requests.body_size());
      replies.Publish(slot, number++);
    }
  });

  const auto send = [&](size_t slot, uint64_t number) {
    std::memcpy(requests.body(slot), &number, kStampSize);
    requests.Publish(slot, number);
  };
  const auto meter = std::make_unique<EchoMeter>(shape);
  for (size_t slot = 0; slot < shape.depth; ++slot) send(slot, slot);
  Status status;
  for (size_t number = 0, slot = 0; replies.Await(slot, number, *stop); slot = next(slot)) {
    std::memcpy(landed.body(slot), replies.body(slot), replies.body_size());
    if (std::memcmp(landed.body(slot), &number, kStampSize) != 0) status = WrongReply(number);
    if (!status.ok() || !meter->CountReply()) break;
    send(slot, shape.depth + number++);
  }
  *stop = true;
  server.join();
  if (status.ok()) meter->Print();
  return status;
}

Status JobByMemcpy(const JobShape& shape, Clock::duration duration) {
  GDRPC_ASSIGN_OR_RETURN(JobMemory source, JobMemory::Allocate(shape, 1));
  GDRPC_ASSIGN_OR_RETURN(const JobMemory destination, JobMemory::Allocate(shape, 2));
  source.Fill();
  const auto round = [from = source.pieces(), to = destination.pieces()] {
    for (size_t i = 0; i < from.size(); ++i) {
      std::memcpy(to[i].iov_base, from[i].iov_base, from[i].iov_len);
    }
    return Status();
  };
  return MeasureJob(shape, duration, round, [&] { return destination.Check(); });
}

}  // namespace gdrpc::bench
