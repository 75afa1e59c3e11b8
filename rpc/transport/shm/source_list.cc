#include <algorithm>

#include <gdrpc/rpc/transport/shm/source_list.h>

namespace gdrpc::shm {
namespace {

// The list is a sequence of spans. Each is this header, then a region's id and an offset for each
// allocation, then an offset for each page. With no pages it is contiguous, in one allocation.
struct SpanHeader {
  static constexpr size_t kSize = 48;
  static constexpr size_t kAllocationSize = 16;
  static constexpr size_t kPageSize = 8;

  static SpanHeader Load(const std::byte* at) {
    return {Load32(at),      Load32(at + 4),  Load64(at + 8), Load64(at + 16),
            Load64(at + 24), Load64(at + 32), Load64(at + 40)};
  }
  void Store(std::byte* at) const {
    Store32(at, static_cast<uint32_t>(allocations));
    Store32(at + 4, static_cast<uint32_t>(pages));
    for (const size_t field : {size, skip, piece_size, pieces, piece_stride})
      Store64(at += 8, field);
  }
  size_t encoded_size() const { return kSize + allocations * kAllocationSize + pages * kPageSize; }

  size_t allocations;
  size_t pages;
  size_t size;
  size_t skip = 0;  // Bytes of the first page that are not part of it.
  size_t piece_size = 0;
  size_t pieces = 0;
  size_t piece_stride = 0;
};

// `visit` gets each span's header, allocations and page offsets. A page list makes at most three:
// the end of one allocation, whole ones, and the start of another.
template <typename Visit>
void ForEachSpan(const IOBuf& chunk, Visit visit) {
  for (const BlockRef& ref : IOBufAccess::Refs(chunk)) {
    if (ref.block->pages == nullptr) {
      const PageLayout::Allocation whole{ref.block->data + ref.offset, ref.block->region};
      visit(SpanHeader{1, 0, ref.size}, &whole, nullptr);
      continue;
    }
    const PageLayout& layout = *ref.block->pages;
    const size_t page_size = layout.piece_size * layout.pieces_per_page;
    const size_t allocation_size = page_size * layout.page_offsets.size();
    for (size_t at = ref.offset, end = at + ref.size; at != end;) {
      const size_t within = at % allocation_size;
      const size_t whole = within == 0 ? (end - at) / allocation_size : 0;
      const size_t in_each = std::min(end - at, allocation_size - within);
      const size_t first_page = within / page_size;
      const SpanHeader header{std::max<size_t>(whole, 1),
                              (within + in_each - 1) / page_size - first_page + 1,
                              std::max<size_t>(whole, 1) * in_each,
                              within % page_size,
                              layout.piece_size,
                              layout.pieces_per_page,
                              layout.piece_stride};
      visit(header, &layout.allocations[at / allocation_size], &layout.page_offsets[first_page]);
      at += header.size;
    }
  }
}

// Arithmetic on the peer's numbers, which sticks at the largest value instead of wrapping.
size_t Sum(size_t a, size_t b) { return __builtin_add_overflow(a, b, &a) ? SIZE_MAX : a; }
size_t Product(size_t a, size_t b) { return __builtin_mul_overflow(a, b, &a) ? SIZE_MAX : a; }

// The GPU from which all the regions can be seen, `wanted` if possible. Null if there is none.
const MemorySpace* ChooseGpu(std::span<const std::shared_ptr<const Import>> regions,
                             const MemorySpace* wanted) {
  const auto sees_all = [&](const MemorySpace* space) {
    return std::all_of(regions.begin(), regions.end(),
                       [&](const auto& region) { return region->ViewFrom(space) != nullptr; });
  };
  if (wanted != nullptr && sees_all(wanted)) return wanted;
  for (const std::unique_ptr<Region>& view : regions.front()->views) {
    if (sees_all(view->space())) return view->space();
  }
  return nullptr;
}

// Reads the pages, and returns how far from an allocation's start they reach.
Result<size_t> ReadPages(const SpanHeader& header, const std::byte* at, PageLayout& layout) {
  const size_t total =
      Product(Product(header.piece_size, header.pieces), header.pages * header.allocations);
  if (total == SIZE_MAX || Sum(header.skip, header.size) > total) {
    return Breach("the peer named {} bytes of a page list that has {}", header.size, total);
  }
  layout.piece_size = header.piece_size;
  layout.pieces_per_page = header.pieces;
  layout.piece_stride = header.piece_stride;
  layout.page_offsets.resize(header.pages);
  size_t last = 0;
  for (size_t& offset : layout.page_offsets) {
    offset = Load64(std::exchange(at, at + SpanHeader::kPageSize));
    last = std::max(last, offset);
  }
  return Sum(Sum(last, Product(header.pieces - 1, header.piece_stride)), header.piece_size);
}

Status ReadSpan(const SpanHeader& header, const std::byte* at, const Imports& imports,
                const MemorySpace* destination, Source& source) {
  const auto layout = std::make_shared<PageLayout>();
  size_t extent = header.size;
  if (header.pages != 0) {
    GDRPC_ASSIGN_OR_RETURN(
        extent, ReadPages(header, at + header.allocations * SpanHeader::kAllocationSize, *layout));
  }
  const auto offset_of = [at](size_t i) {
    return Load64(at + i * SpanHeader::kAllocationSize + 8);
  };
  for (size_t i = 0; i < header.allocations; ++i) {
    const uint64_t id = Load64(at + i * SpanHeader::kAllocationSize);
    std::shared_ptr<const Import> region = imports.Find(id);
    if (region == nullptr || Sum(offset_of(i), extent) > region->size ||
        (i != 0 && region->on_device != source.regions.back()->on_device)) {
      return Breach("the peer named bytes that are not in its region {}", id);
    }
    source.regions.push_back(std::move(region));
  }

  const auto regions = std::span(source.regions).last(header.allocations);
  const bool on_device = regions.front()->on_device;
  const MemorySpace* gpu = on_device ? ChooseGpu(regions, destination) : nullptr;
  if (on_device && gpu == nullptr) return Breach("no one GPU reaches all of the peer's page list");
  Region* slowest = nullptr;  // One that is not pinned decides for all.
  for (const std::shared_ptr<const Import>& region : regions) {
    Region* view = on_device ? region->ViewFrom(gpu) : region->views.front().get();
    if (slowest == nullptr || view->space() == nullptr) slowest = view;
    layout->allocations.push_back(
        {view->range().data() + offset_of(layout->allocations.size()), view});
  }

  auto* block = new OutsideBlock;
  block->location = slowest->location();
  block->space = slowest->space();
  block->writable = false;
  if (header.pages == 0) {
    block->data = layout->allocations.front().base;
    block->region = slowest;
    block->capacity = header.size;
  } else {
    block->pages = layout.get();
    block->keep_alive = layout;
    block->capacity = layout->size();
  }
  source.bytes.append(IOBufAccess::Wrap(block, header.skip, header.size));
  return {};
}

}  // namespace

bool WriteChunkNotice(Line& line, Exports& exports, const IOBuf& chunk, uint32_t tag) {
  size_t size = sizeof(tag);
  bool mapped = true;
  ForEachSpan(chunk, [&](const SpanHeader& header, const PageLayout::Allocation* allocations,
                         const size_t* /*pages*/) {
    size += header.encoded_size();
    for (size_t i = 0; i < header.allocations; ++i) mapped &= exports.Offer(*allocations[i].region);
  });
  if (!mapped) return false;

  std::byte* at = line.Write(Notice::kChunk, size);
  Store32(std::exchange(at, at + sizeof(tag)), tag);
  ForEachSpan(chunk, [&](const SpanHeader& header, const PageLayout::Allocation* allocations,
                         const size_t* pages) {
    std::byte* to = at + SpanHeader::kSize;
    header.Store(std::exchange(at, at + header.encoded_size()));
    for (const PageLayout::Allocation& allocation : std::span(allocations, header.allocations)) {
      Store64(to, exports.IdOf(*allocation.region));
      Store64(to + 8, allocation.base - allocation.region->range().data());
      to += SpanHeader::kAllocationSize;
    }
    for (const size_t offset : std::span(pages, header.pages)) {
      Store64(std::exchange(to, to + SpanHeader::kPageSize), offset);
    }
  });
  return true;
}

Result<Source> ReadSourceList(Bytes list, const Imports& imports, const MemorySpace* destination,
                              size_t limit) {
  Source source;
  while (!list.empty()) {
    if (list.size() < SpanHeader::kSize) return Breach("the peer's chunk notice is cut short");
    const SpanHeader header = SpanHeader::Load(list.data());
    if (header.encoded_size() > list.size() || header.allocations == 0 || header.size == 0 ||
        (header.pages == 0 && (header.allocations != 1 || header.skip != 0))) {
      return Breach("the peer's chunk notice makes no sense");
    }
    if (header.size > limit - source.bytes.size()) {
      return Breach("the peer sent a chunk longer than the {} bytes granted", limit);
    }
    GDRPC_RETURN_IF_ERROR(
        ReadSpan(header, list.data() + SpanHeader::kSize, imports, destination, source));
    list = list.subspan(header.encoded_size());
  }
  return source;
}

}  // namespace gdrpc::shm
