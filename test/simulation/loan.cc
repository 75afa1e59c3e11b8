#include <algorithm>
#include <cstring>
#include <optional>

#include <gdrpc/test/simulation/loan.h>

namespace gdrpc::simulation {
namespace {

// What a Registration keeps.
struct Registered {
  std::array<std::optional<Region>, 2> regions;
  PageLayout layout;
};

// Shuffled pages of strided pieces, over one or two allocations that have yet to be placed.
PageLayout RandomLayout(Random& random, size_t size, size_t& allocation_size) {
  PageLayout layout;
  layout.allocations.resize(random.Between(1, 2));
  layout.piece_size = 1 + size / random.Between(1, 12);
  layout.pieces_per_page = random.Between(1, 3);
  layout.piece_stride = layout.piece_size + random.Below(3);
  const size_t page_size = layout.pieces_per_page * layout.piece_stride;
  for (allocation_size = 0; layout.size() < size; allocation_size += page_size) {
    layout.page_offsets.push_back(allocation_size);
    std::swap(layout.page_offsets.back(),
              layout.page_offsets[random.Below(layout.page_offsets.size())]);
  }
  return layout;
}

}  // namespace

IOBuf Loan::Source(Bytes content, bool on_stream, bool host_only) {
  source_ = true;
  content_ = content;
  IOBuf buffer = Make(content.size(), on_stream, host_only);
  if (!on_stream) Fill();
  return buffer;
}

IOBuf Loan::Destination(size_t size, bool on_stream) { return Make(size, on_stream, false); }

IOBuf Loan::Make(size_t size, bool on_stream, bool host_only) {
  Random& random = host_.world.random;
  IOBuf buffer;
  bool after_copied = false;
  for (auto left = random.Pick<size_t>({1, 1, 1, 2, 3, 4}); buffer.size() < size; --left) {
    const size_t rest = size - buffer.size();
    const size_t part = left == 1 ? rest : random.Between(1, rest);
    Kind kind = random.Pick({Kind::kCopied, Kind::kHeap, Kind::kPool, Kind::kUnregistered,
                             Kind::kRegistered, Kind::kRegistered, Kind::kPages, Kind::kPages});
    // Neither can be a destination here, and copied neighbours would make one part.
    if (kind <= Kind::kHeap && (!source_ || after_copied)) kind = Kind::kRegistered;
    if (only_registered_) kind = random.Pick({Kind::kPool, Kind::kRegistered, Kind::kPages});
    after_copied = kind == Kind::kCopied;
    const Location location =
        host_only ? Location::Host()
                  : random.Pick({Location::Host(), Location::Host(), Location::Pinned(0),
                                 Location::Device(0), Location::Device(0), Location::Device(1)});
    buffer.append(MakePart(kind, location, buffer.size(), part));
    parts_.push_back(part);
  }
  for (Part& part : tracked_) part.allocation->on_stream = on_stream;
  return buffer;
}

IOBuf Loan::MakePart(Kind kind, Location location, size_t offset, size_t size) {
  IOBuf part;
  Allocation* allocation = nullptr;
  if (kind == Kind::kCopied) {
    part.append(&content_[offset], size);
    return part;
  }
  if (kind == Kind::kHeap) {
    part = *IOBuf::Allocate(size);
    std::memcpy(part.part(0).data, &content_[offset], size);
    heap_.append(part);
    return part;
  }
  if (kind == Kind::kPool) {
    allocation = &host_.memory.Allocate(role_, host_.process, size, location.on_device());
    part = host_.memory.WrapPooled(*allocation, host_.UserPool(location));
  } else {
    part = Borrow(kind, location, size, allocation);
  }
  tracked_.push_back({allocation, SegmentsOf(part), offset});
  return part;
}

IOBuf Loan::Borrow(Kind kind, Location location, size_t size, Allocation*& allocation) {
  Random& random = host_.world.random;
  const auto registered = std::make_shared<Registered>();
  PageLayout& layout = registered->layout;
  size_t stride = size;
  if (kind == Kind::kPages) layout = RandomLayout(random, size, stride);
  const size_t count = std::max<size_t>(1, layout.allocations.size());
  allocation = &host_.memory.Allocate(role_, host_.process, count * stride, location.on_device());

  auto* block = new OutsideBlock;
  block->location = location;
  block->space = host_.SpaceOf(location);
  block->writable = !source_;
  block->keep_alive = registered;
  block->on_release = [&memory = host_.memory, allocation] { memory.Release(*allocation); };
  for (size_t i = 0; i < count; ++i) {
    const std::span range(allocation->address + i * stride, stride);
    Region& region = registered->regions[i].emplace(range, location, block->space, nullptr);
    if (kind == Kind::kPages) layout.allocations[i] = {range.data(), &region};
    if (kind == Kind::kRegistered) block->region = &region;
  }
  if (kind == Kind::kPages) {
    ++host_.world.count.page_lists;
    block->pages = &layout;
    block->capacity = layout.size();
  } else {
    block->data = allocation->address;
    block->capacity = size;
  }
  return IOBufAccess::Wrap(block, random.Between(0, block->capacity - size), size);
}

void Loan::Fill() {
  for (const Part& part : tracked_) {
    if (part.allocation->released) continue;
    const std::byte* next = &content_[part.offset];
    for (const Segment& segment : part.segments) {
      std::memcpy(Memory::Backing(segment.data), std::exchange(next, next + segment.size),
                  segment.size);
    }
  }
}

void Loan::RunKernel() {
  for (const Part& part : tracked_) {
    Allocation& allocation = *part.allocation;
    allocation.on_stream = false;
    host_.world.Check(allocation.released || IsAll(Memory::Backing(allocation.address),
                                                   allocation.size, Memory::kFresh),
                      "{} was written before the user's stream had finished with it", role_);
  }
  if (source_) Fill();
}

bool Loan::touched() const {
  return std::any_of(tracked_.begin(), tracked_.end(),
                     [](const Part& part) { return part.allocation->touched; });
}

void Loan::Reclaim(std::string_view when) {
  for (const Part& part : tracked_) {
    // A pool's block has no owner who waits for it.
    host_.world.Check(part.allocation->released || part.allocation->pooled,
                      "{} was still held when {}", role_, when);
  }
  for (size_t i = 0; i < heap_.part_count(); ++i) {
    std::memset(heap_.part(i).data, 0xEE, heap_.part(i).size);
  }
  heap_.clear();
}

}  // namespace gdrpc::simulation
