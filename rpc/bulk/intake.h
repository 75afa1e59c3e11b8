#pragma once

#include <functional>
#include <memory>
#include <optional>

#include <gdrpc/butil/recycled.h>
#include <gdrpc/rpc/bulk/cargo.h>
#include <gdrpc/rpc/bulk/lane.h>
#include <gdrpc/rpc/bulk/preparation.h>
#include <gdrpc/rpc/wire/meta.h>

namespace gdrpc {

// A message or attachment that came in its frame, or that the peer has announced.
struct Parcel {
  IOBuf bytes;
  std::optional<Announcement> announced;

  size_t size() const { return announced ? announced->parts.size : bytes.size(); }
};

// What a call frame brings.
struct Arrival {
  Parcel message;
  Parcel attachment;
  LandingReport request_landing;

  // Copies it out of the frame and checks it against this end's limits. `failure` is the code for a
  // frame that makes no sense.
  Status Read(const CallFrame& frame, const BulkLane& lane, Code failure);
};

// Lands one parcel: finds or waits for its destination, has it granted or copied, and makes the
// bytes visible to the GPU.
class Intake final : public Recycled<Intake> {
 public:
  struct Order {
    Parcel parcel;
    std::optional<IOBuf> destination;  // Without one it lands in the pools.
    std::shared_ptr<Fence> fence;      // For the destination.
    bool require_direct = false;
    const std::function<void(const Progress&)>* on_progress = nullptr;
  };

  // Neither is called from inside a method of the intake.
  struct Events {
    // At most once, before `ended`, for a failure that did not come from Abort. The peer must be
    // told now, since the destination may not come back until it has filled its grants.
    std::function<void(const Status&)> failed;
    // Once, when nothing can write to the destination any more. It may destroy the intake.
    std::function<void(Result<IOBuf>)> ended;
  };

  Intake(BulkLane& lane, Order order, Tally& tally, Events events);

  // The owner tells the peer.
  void Abort(const Status& why);
  // Whether the destination is ready, so that the rest is up to the peer.
  bool moving() const { return step_ == Step::kMoving; }

 private:
  enum class Step { kAllocating, kPreparing, kMoving, kFlushing };

  void Advance();
  std::optional<Status> Allocate();
  Status Begin();
  Status CopyFromFrame();
  void Flush();
  void Fail(const Status& why);
  std::function<void(Status)> Await();

  BulkLane& lane_;
  Order order_;
  Tally& tally_;
  Events events_;
  Deferred wake_;
  Step step_ = Step::kAllocating;
  Status error_;
  bool owner_knows_ = false;
  size_t awaited_ = 0;  // Copies and flushes.

  std::optional<LandingQuota::Share> share_;
  std::optional<TimePoint> give_up_;
  Reservation reservation_;
  std::optional<Location> device_landing_;
  IOBuf host_memory_;
  IOBuf device_memory_;

  Preparation preparation_;
  InboundTransfer transfer_;
  Lifeline lifeline_;
};

}  // namespace gdrpc
