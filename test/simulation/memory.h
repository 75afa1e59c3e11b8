#pragma once

// The memory of one schedule. No address is used twice, so every access can be judged, and a canary
// can stay in released memory to the end. Device addresses fault when the CPU touches them.

#include <cstddef>
#include <deque>
#include <functional>
#include <string_view>
#include <vector>

#include <gdrpc/butil/segment_cursor.h>
#include <gdrpc/rpc/wire/frame.h>
#include <gdrpc/test/simulation/world.h>

namespace gdrpc::simulation {

// Bare addresses, which like a NIC's keep nothing alive.
using Segments = std::vector<Segment>;
Segments SegmentsOf(const IOBuf& buffer);

// `size` bytes that are unlikely to match any others of the schedule.
Bytes RandomBytes(Random& random, size_t size);

struct Allocation {
  std::string_view role;
  const Process* process;
  std::byte* address;
  size_t offset;
  size_t size;
  bool pooled = false;     // Once released, it may be given to another call at once.
  bool on_stream = false;  // A kernel of the user's is still at work on it.
  bool touched = false;
  bool released = false;
};

class Memory {
 public:
  // What an allocation holds at first.
  static constexpr std::byte kFresh{0xAA};

  explicit Memory(World& world) : world_(world) {}

  Allocation& Allocate(std::string_view role, const Process& process, size_t size, bool device);
  // Overwrites it with the canary.
  void Release(Allocation& allocation);
  // One block over a pooled allocation, which its last reference releases.
  IOBuf WrapPooled(Allocation& allocation, Region& region, std::function<void()> on_release = {});

  // The bytes behind any address, with no questions asked.
  static std::byte* Backing(std::byte* address);

  // The same, on behalf of `who`, who must be allowed there now.
  std::byte* Access(std::string_view who, std::byte* address, size_t size);
  // These start `offset` bytes into the segments.
  void Read(std::string_view who, const Segments& from, size_t offset, std::span<std::byte> to);
  void Write(std::string_view who, const Segments& to, size_t offset, Bytes from);
  bool Holds(std::string_view who, const IOBuf& buffer, Bytes expected);

  void CheckReleased(const Process& process);
  void CheckCanaries();

 private:
  template <typename F>
  void Walk(std::string_view who, const Segments& segments, size_t offset, size_t size, F visit);

  World& world_;
  std::deque<Allocation> allocations_;
  std::vector<size_t> offsets_;
  size_t used_ = 0;
};

bool IsAll(const std::byte* bytes, size_t size, std::byte value);

}  // namespace gdrpc::simulation
