#pragma once

// What the echo programs that gdrpc is compared with share, so that they are measured and checked
// as `throughput` is.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <gdrpc/butil/status.h>
#include <gdrpc/example/latency_histogram.h>

namespace gdrpc::bench {

using Clock = std::chrono::steady_clock;

struct EchoShape {
  // From --size, --depth and --seconds.
  static Result<EchoShape> FromFlags();

  size_t size = 0;  // Whole words, and room for two stamps.
  size_t depth = 0;
  Clock::duration duration{};
};

// Counts replies, after a warm-up of a tenth of the duration. It reads the clock for one call in
// every `depth`, since that costs as much as the cheapest calls do.
class EchoMeter {
 public:
  explicit EchoMeter(const EchoShape& shape) : shape_(shape) {}

  // Says whether more calls are wanted. After that, replies no longer count.
  bool CountReply() {
    if (++uncounted_ == shape_.depth && phase_ != kDone) EndCycle();
    return phase_ != kDone;
  }

  // One line of JSON with the keys of `throughput`.
  void Print() const;

 private:
  void EndCycle();

  const EchoShape shape_;
  enum { kWarming, kTiming, kDone } phase_ = kWarming;
  Clock::time_point phase_start_ = Clock::now();
  Clock::time_point cycle_start_ = phase_start_;
  size_t uncounted_ = 0;
  uint64_t calls_ = 0;
  LatencyHistogram latencies_;
};

// A message carries its call's number in its first and last word.
inline constexpr size_t kStampSize = sizeof(uint64_t);

inline void Stamp(std::byte* message, size_t size, uint64_t number) {
  std::memcpy(message, &number, kStampSize);
  std::memcpy(message + size - kStampSize, &number, kStampSize);
}

inline bool HasStamps(const std::byte* message, size_t size, uint64_t number) {
  return std::memcmp(message, &number, kStampSize) == 0 &&
         std::memcmp(message + size - kStampSize, &number, kStampSize) == 0;
}

Status WrongReply(uint64_t number);

}  // namespace gdrpc::bench
