#include <algorithm>
#include <numeric>

#include <gdrpc/gpu/paged_copy.h>

namespace gdrpc {
namespace {

// Listing this many pieces takes the host about as long as a launch.
constexpr size_t kFewPieces = 512;
constexpr size_t kMostPieces = size_t{1} << 20;
// Pieces are cut down to this, where they halve evenly, so that the last blocks end together.
constexpr size_t kGoodStep = 32768;
// A step that is smaller than this must be a good share of a piece, or it wastes the GPU's time.
constexpr size_t kSmallStep = 1024;

// Where a reference to a page list starts.
struct Start {
  explicit Start(const BlockRef& ref)
      : layout(*ref.block->pages),
        count(layout.page_offsets.size()),
        page_size(layout.piece_size * layout.pieces_per_page),
        skip(ref.offset % page_size),
        page(ref.offset / page_size % count),
        allocation(ref.offset / page_size / count) {}

  const PageLayout& layout;
  const size_t count;
  const size_t page_size;
  const size_t skip;
  const size_t page;
  const size_t allocation;
};

// The distance between cuts that meet every end of a piece on both sides, or 0 if none will do.
size_t ChooseStep(const BlockRef& to, const BlockRef& from) {
  const size_t to_piece = to.block->pages != nullptr ? to.block->pages->piece_size : 0;
  const size_t from_piece = from.block->pages != nullptr ? from.block->pages->piece_size : 0;
  size_t step = std::gcd(to_piece, from_piece);
  if (to_piece != 0 && from_piece != 0) {
    step = std::gcd(step, std::max(to.offset, from.offset) - std::min(to.offset, from.offset));
    if (step < kSmallStep && step < std::min(to_piece, from_piece) / 4) return 0;
  }
  while (step > kGoodStep && step % 2 == 0) step /= 2;
  return step <= kMaxPieceSize ? step : 0;
}

// How many of the reference's bytes the tables have room for.
size_t Room(const BlockRef& ref, size_t max_pages) {
  if (ref.block->pages == nullptr) return ref.size;
  const Start start(ref);
  const size_t pages =
      start.count > max_pages ? max_pages : PageTables::kBases * start.count - start.page;
  const size_t needed = (start.skip + ref.size - 1) / start.page_size + 1;
  return needed <= pages ? ref.size : pages * start.page_size - start.skip;
}

PagedSide Describe(const BlockRef& ref, size_t size, PageTables::Side& tables) {
  if (ref.block->pages == nullptr) {
    return {.base = reinterpret_cast<uint64_t>(ref.block->data + ref.offset)};
  }
  const Start start(ref);
  const PageLayout& layout = start.layout;
  const size_t pages = (start.skip + size - 1) / start.page_size + 1;
  const size_t allocations = (start.page + pages - 1) / start.count + 1;
  const auto base = [&](size_t i) {
    return reinterpret_cast<uint64_t>(layout.allocations[start.allocation + i].base);
  };
  const size_t* first = layout.page_offsets.data() + start.page;
  const auto apart = [&](size_t a, size_t b) { return b != a + layout.piece_size; };
  if (allocations == 1 && layout.pieces_per_page == 1 &&
      std::adjacent_find(first, first + pages, apart) == first + pages) {
    return {.base = base(0) + *first + start.skip};
  }

  const size_t entries = std::min(pages, start.count);
  const size_t before_end = std::min(entries, start.count - start.page);
  std::copy_n(layout.page_offsets.data(), entries - before_end,
              std::copy_n(first, before_end, tables.pages));
  for (size_t i = 0; i < allocations; ++i) tables.bases[i] = base(i);
  return {.base = base(0),
          .bases = allocations == 1 ? nullptr : tables.bases,
          .pages = tables.pages,
          .first_page = start.page,
          .page_count = start.count,
          .skip = start.skip,
          .piece_size = layout.piece_size,
          .pieces_per_page = layout.pieces_per_page,
          .piece_stride = layout.piece_stride};
}

}  // namespace

std::optional<PagedCopy> DescribePages(const BlockRef& to, const BlockRef& from, size_t max_size,
                                       size_t max_pages, PageTables& tables) {
  const size_t step = ChooseStep(to, from);
  if (step == 0 || std::min(to.size, from.size) / step < kFewPieces) return std::nullopt;
  const size_t size =
      std::min({max_size, kMostPieces * step, Room(to, max_pages), Room(from, max_pages)});
  const size_t lead = (to.block->pages != nullptr ? to.offset : from.offset) % step;
  return PagedCopy{Describe(to, size, tables.to), Describe(from, size, tables.from), size, step,
                   lead};
}

}  // namespace gdrpc
