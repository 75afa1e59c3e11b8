#pragma once

#include <cstddef>
#include <list>
#include <optional>

#include <gdrpc/rpc/bulk/receiver.h>
#include <gdrpc/rpc/bulk/sender.h>

namespace gdrpc {

// Limits the pool memory that one connection's unfinished attachments hold. First come, first
// served; one attachment alone may exceed it.
class LandingQuota {
 public:
  class Share;
  LandingQuota(Scheduler& loop, size_t limit) : loop_(loop), limit_(limit) {}

 private:
  Scheduler& loop_;
  const size_t limit_;
  size_t used_ = 0;
  std::list<Share*> waiting_;
};

// A place in the queue, and then bytes of the quota, until it is destroyed.
class LandingQuota::Share {
 public:
  // `wake` is requested when Poll is worth calling again.
  Share(LandingQuota& quota, size_t size, Deferred& wake)
      : quota_(quota),
        size_(size),
        wake_(wake),
        place_(quota.waiting_.insert(quota.waiting_.end(), this)) {}
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  ~Share() {
    if (held_) {
      quota_.used_ -= size_;
    } else {
      quota_.waiting_.erase(place_);
    }
    WakeNext();
  }

  // Whether the bytes are held.
  bool Poll() {
    if (held_ || quota_.waiting_.front() != this) return held_;
    if (quota_.used_ != 0 && quota_.used_ + size_ > quota_.limit_) return false;
    quota_.used_ += size_;
    quota_.waiting_.pop_front();
    held_ = true;
    WakeNext();
    return true;
  }

 private:
  void WakeNext() {
    if (!quota_.waiting_.empty()) quota_.waiting_.front()->wake_.Request(quota_.loop_);
  }

  LandingQuota& quota_;
  const size_t size_;
  Deferred& wake_;
  const std::list<Share*>::iterator place_;
  bool held_ = false;
};

// Where an end of a connection puts attachments that nobody has placed.
struct LandingPolicy {
  MemoryRequest::Purpose purpose;
  std::optional<Location> device_landing;
};

// One connection's bulk lane.
struct BulkLane : LaneContext {
  BulkLane(LaneContext context, LandingPolicy landing)
      : LaneContext(std::move(context)),
        landing(landing),
        quota(*environment.loop, environment.options().landing_quota),
        sender(*this),
        receiver(*this) {}

  const LandingPolicy landing;
  LandingQuota quota;
  BulkSender sender;
  BulkReceiver receiver;
};

}  // namespace gdrpc
