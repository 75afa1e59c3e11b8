#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include <gdrpc/butil/region.h>
#include <gdrpc/test/simulation/memory.h>

namespace gdrpc::simulation {
namespace {

constexpr size_t kArenaSize = size_t{64} << 20;
constexpr size_t kNoiseSize = size_t{256} << 10;
constexpr std::byte kCanary{0xDD};

// The first half holds all the bytes. The second is the same memory as a GPU addresses it.
std::byte* Arena() {
  static std::byte* const arena = [] {
    void* mapping = mmap(nullptr, 2 * kArenaSize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping, kArenaSize, PROT_READ | PROT_WRITE) != 0) {
      throw std::runtime_error("cannot map the simulation's memory");
    }
    return static_cast<std::byte*>(mapping);
  }();
  return arena;
}

size_t ArenaOffset(const std::byte* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(Arena());
}

struct PooledBlock : Block {
  Memory* memory;
  Allocation* allocation;
  std::function<void()> on_release;
};

}  // namespace

Segments SegmentsOf(const IOBuf& buffer) {
  Segments segments;
  for (SegmentCursor cursor(buffer); !cursor.done();) segments.push_back(cursor.Next());
  return segments;
}

Bytes RandomBytes(Random& random, size_t size) {
  static const std::vector<std::byte> noise = [] {
    std::vector<std::byte> bytes(kNoiseSize);
    Random source(0);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(source.Next());
    return bytes;
  }();
  return Bytes(noise).subspan(random.Below(kNoiseSize - size), size);
}

bool IsAll(const std::byte* bytes, size_t size, std::byte value) {
  return size == 0 || (bytes[0] == value && std::memcmp(bytes, bytes + 1, size - 1) == 0);
}

Allocation& Memory::Allocate(std::string_view role, const Process& process, size_t size,
                             bool device) {
  const size_t offset = used_;
  used_ += (size / IOBuf::kAlignment + 1) * IOBuf::kAlignment;
  if (used_ > kArenaSize) throw std::runtime_error("the simulation's memory is used up");
  std::fill_n(Arena() + offset, size, kFresh);
  offsets_.push_back(offset);
  return allocations_.emplace_back(
      Allocation{role, &process, Arena() + offset + (device ? kArenaSize : 0), offset, size});
}

void Memory::Release(Allocation& allocation) {
  world_.Check(!std::exchange(allocation.released, true), "{} was released twice", allocation.role);
  world_.Check(!(allocation.pooled && allocation.on_stream),
               "{} went back to its pool while the user's stream was still using it",
               allocation.role);
  std::fill_n(Arena() + allocation.offset, allocation.size, kCanary);
}

IOBuf Memory::WrapPooled(Allocation& allocation, Region& region, std::function<void()> on_release) {
  allocation.pooled = true;
  auto* block = new PooledBlock{{}, this, &allocation, std::move(on_release)};
  block->location = region.location();
  block->data = allocation.address;
  block->capacity = allocation.size;
  block->region = &region;
  block->space = region.space();
  block->destroy = [](Block* base) {
    const std::unique_ptr<PooledBlock> pooled(static_cast<PooledBlock*>(base));
    pooled->memory->Release(*pooled->allocation);
    if (pooled->on_release) pooled->on_release();
  };
  return IOBufAccess::Wrap(block, 0, allocation.size);
}

std::byte* Memory::Backing(std::byte* address) {
  return ArenaOffset(address) - kArenaSize < kArenaSize ? address - kArenaSize : address;
}

std::byte* Memory::Access(std::string_view who, std::byte* address, size_t size) {
  std::byte* backing = Backing(address);
  const size_t offset = ArenaOffset(backing);
  if (offset >= kArenaSize) return backing;  // The heap is left to the sanitizers.
  Allocation& allocation = allocations_[std::upper_bound(offsets_.begin(), offsets_.end(), offset) -
                                        offsets_.begin() - 1];
  allocation.touched = true;
  world_.Check(offset + size <= allocation.offset + allocation.size, "{} ran past the end of {}",
               who, allocation.role);
  world_.Check(!allocation.released, "{} reached {} after its release", who, allocation.role);
  world_.Check(!allocation.on_stream, "{} reached {} before the user's stream had", who,
               allocation.role);
  return backing;
}

template <typename F>
void Memory::Walk(std::string_view who, const Segments& segments, size_t offset, size_t size,
                  F visit) {
  size_t done = 0;
  for (auto segment = segments.begin(); done < size; ++segment) {
    const size_t skipped = std::min(offset, segment->size);
    offset -= skipped;
    const size_t length = std::min(segment->size - skipped, size - done);
    if (length != 0) visit(Access(who, segment->data + skipped, length), done, length);
    done += length;
  }
}

void Memory::Read(std::string_view who, const Segments& from, size_t offset,
                  std::span<std::byte> to) {
  Walk(who, from, offset, to.size(),
       [&](std::byte* bytes, size_t at, size_t size) { std::memcpy(&to[at], bytes, size); });
}

void Memory::Write(std::string_view who, const Segments& to, size_t offset, Bytes from) {
  Walk(who, to, offset, from.size(),
       [&](std::byte* bytes, size_t at, size_t size) { std::memcpy(bytes, &from[at], size); });
}

bool Memory::Holds(std::string_view who, const IOBuf& buffer, Bytes expected) {
  if (buffer.size() != expected.size()) return false;
  world_.count.checked_bytes += expected.size();
  for (SegmentCursor cursor(buffer); !cursor.done();) {
    const Segment segment = cursor.Next();
    if (std::memcmp(Access(who, segment.data, segment.size), expected.data(), segment.size) != 0) {
      return false;
    }
    expected = expected.subspan(segment.size);
  }
  return true;
}

void Memory::CheckReleased(const Process& process) {
  for (const Allocation& allocation : allocations_) {
    world_.Check(allocation.released || allocation.process != &process,
                 "{} of {} bytes never came back", allocation.role, allocation.size);
  }
}

void Memory::CheckCanaries() {
  for (const Allocation& allocation : allocations_) {
    world_.Check(IsAll(Arena() + allocation.offset, allocation.size, kCanary),
                 "{} was written after its release", allocation.role);
  }
}

}  // namespace gdrpc::simulation
