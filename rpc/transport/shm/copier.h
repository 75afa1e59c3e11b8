#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include <gdrpc/butil/ring.h>
#include <gdrpc/rpc/transport/shm/segment.h>
#include <gdrpc/rpc/transport/shm/source_list.h>
#include <gdrpc/rpc/transport/transport.h>

namespace gdrpc::shm {

// The receiving direction of the bulk lane: it copies each chunk from the sender's memory into the
// receive that was posted for it. A GPU does that if either side is in device memory. Otherwise the
// loop does, a slice at a time, so that messages flow meanwhile.
class Copier {
 public:
  struct Copied {
    uint32_t tag;
    size_t length;
    CopyOutcome outcome;
  };

  // `half` is the one that this end reads. `on_gpu_done` runs on the loop, also after Close.
  Copier(const Environment& environment, Half& half, std::function<void()> on_gpu_done)
      : environment_(environment), half_(half), on_gpu_done_(std::move(on_gpu_done)) {}

  void Post(const IOBuf& room);
  Withdrawal Withdraw(size_t index);
  // A failure is the peer's breach of the protocol.
  Status OnNotice(Bytes body, const Imports& imports);

  // Whether some chunk has been named and not yet reported,
  bool busy() const { return named_ != 0; }
  // whether the loop has copying to do,
  bool has_work() const { return started_ != named_; }
  // and whether a GPU has.
  bool gpu_busy() const { return gpu_copies_ != 0; }

  // Starts what a GPU copies, and copies one slice of the rest.
  void Work();
  // The oldest receive, if it is over.
  std::optional<Copied> TakeFinished();
  // How many have been taken.
  uint64_t finished() const { return first_; }

  // Lets go of all that no GPU is copying.
  void Close();

 private:
  struct Receive {
    enum class State { kWaiting, kOnGpu, kOver };

    size_t size = 0;
    IOBuf room;     // What is not yet filled. Empty once withdrawn.
    Source source;  // What is not yet copied.
    State state = State::kWaiting;
    Copied result{};
  };

  bool SkipIfWithdrawn();
  bool NeedsGpu(const Receive& receive) const;
  void StartOnGpu();
  void OnGpuDone(uint64_t first, size_t count, const Status& status);
  void Finish(size_t index, bool copied);

  const Environment& environment_;
  Half& half_;
  const std::function<void()> on_gpu_done_;

  Ring<Receive> receives_;
  uint64_t first_ = 0;  // The number of the first receive.
  size_t named_ = 0;    // How many of them have had their notice,
  size_t started_ = 0;  // and how many of those need no more work on the loop.
  size_t gpu_copies_ = 0;
  Lifeline lifeline_;
};

}  // namespace gdrpc::shm
