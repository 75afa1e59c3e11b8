#include <algorithm>
#include <bit>
#include <utility>

#include <gdrpc/gpu/block_cache.h>

namespace gdrpc {
namespace {

constexpr int kSmallestOrder = 8;
constexpr int kLargestOrder = 20;
constexpr size_t kMostBlocksPerSize = 64;

bool IsCached(size_t size) { return std::has_single_bit(size) && size <= 1U << kLargestOrder; }

// Trivially destructible, so that destructors which run late in a thread's end can read it.
thread_local bool thread_ending = false;

}  // namespace

// One thread's blocks of one cache. Either of the two may end first.
struct BlockCache::Shelf {
  struct Stack {
    PoolBlock* top = nullptr;
    size_t count = 0;
  };

  explicit Shelf(BlockCache* owner) : cache(owner) {}

  Stack& StackFor(size_t size) { return stacks[std::countr_zero(size) - kSmallestOrder]; }
  bool closed() const { return cache.load(std::memory_order_relaxed) == nullptr; }

  void Empty(bool close) {
    const std::lock_guard lock(mutex);
    if (closed()) return;
    for (Stack& stack : stacks) {
      if (stack.top != nullptr) cache.load()->give_back_(std::exchange(stack, {}).top);
    }
    if (close) cache = nullptr;
  }

  std::mutex mutex;  // Contended only while the cache is being emptied.
  std::atomic<BlockCache*> cache;
  std::array<Stack, kLargestOrder - kSmallestOrder + 1> stacks;
};

struct BlockCache::ThreadShelves {
  ~ThreadShelves() {
    thread_ending = true;
    for (const auto& shelf : shelves) shelf->Empty(/*close=*/true);
  }

  std::vector<std::shared_ptr<Shelf>> shelves;
};

BlockCache::BlockCache(size_t bytes_per_size, GiveBack give_back)
    : bytes_per_size_(bytes_per_size), give_back_(std::move(give_back)) {}

BlockCache::~BlockCache() {
  for (const auto& shelf : shelves_) shelf->Empty(/*close=*/true);
}

BlockCache::Shelf* BlockCache::ShelfOfThread() {
  if (thread_ending) return nullptr;
  thread_local ThreadShelves mine;
  for (const auto& shelf : mine.shelves) {
    if (shelf->cache.load(std::memory_order_relaxed) == this) return shelf.get();
  }
  const auto closed = [](const auto& shelf) { return shelf->cache == nullptr; };
  std::erase_if(mine.shelves, closed);
  mine.shelves.push_back(std::make_shared<Shelf>(this));
  const std::lock_guard lock(mutex_);
  std::erase_if(shelves_, closed);
  return shelves_.emplace_back(mine.shelves.back()).get();
}

PoolBlock* BlockCache::Pop(size_t size) {
  Shelf* shelf = IsCached(size) ? ShelfOfThread() : nullptr;
  if (shelf == nullptr) return nullptr;
  const std::lock_guard lock(shelf->mutex);
  Shelf::Stack& stack = shelf->StackFor(size);
  if (stack.top == nullptr) return nullptr;
  --stack.count;
  return std::exchange(stack.top, stack.top->next);
}

void BlockCache::Push(PoolBlock* block) {
  const size_t size = block->capacity;
  if (Shelf* shelf = IsCached(size) ? ShelfOfThread() : nullptr) {
    const std::lock_guard lock(shelf->mutex);
    Shelf::Stack& stack = shelf->StackFor(size);
    if (stack.count < kMostBlocksPerSize && stack.count * size < bytes_per_size_ &&
        emptied_.load(std::memory_order_relaxed) == 0) {
      block->next = std::exchange(stack.top, block);
      ++stack.count;
      return;
    }
  }
  block->next = nullptr;
  give_back_(block);
}

BlockCache::Emptied::Emptied(BlockCache& cache) : cache_(cache) {
  cache.emptied_.fetch_add(1, std::memory_order_relaxed);
  const std::lock_guard lock(cache.mutex_);
  for (const auto& shelf : cache.shelves_) shelf->Empty(/*close=*/false);
}

}  // namespace gdrpc
