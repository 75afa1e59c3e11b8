#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <gdrpc/butil/block.h>
#include <gdrpc/gpu/region_heap.h>

namespace gdrpc {

class Pool;

struct PoolBlock : Block {
  std::shared_ptr<Pool> pool;  // Set while an IOBuf refers to the block.
  RegionHeap::Place place{};
  PoolBlock* next = nullptr;
};

// One pool's free blocks, kept by the threads that freed them, so that reuse takes no shared lock.
// It holds powers of two from 256 bytes to 1 MiB. Internal and thread-safe.
class BlockCache {
 public:
  // Takes back a chain of blocks. It is called with a thread's cache locked, so nobody may call the
  // cache while holding a lock that it takes.
  using GiveBack = std::function<void(PoolBlock* chain)>;

  // A thread keeps at most `bytes_per_size` in blocks of each size, or one block.
  BlockCache(size_t bytes_per_size, GiveBack give_back);
  ~BlockCache();

  // Null if this thread has no block of that size.
  PoolBlock* Pop(size_t size);
  // Keeps the block or gives it back.
  void Push(PoolBlock* block);

  // Gives back the blocks of all threads, and lets none be cached while it lives.
  class Emptied {
   public:
    explicit Emptied(BlockCache& cache);
    Emptied(const Emptied&) = delete;
    ~Emptied() { cache_.emptied_.fetch_sub(1, std::memory_order_relaxed); }

   private:
    BlockCache& cache_;
  };

 private:
  struct Shelf;
  struct ThreadShelves;

  // Null once the thread has begun to end.
  Shelf* ShelfOfThread();

  const size_t bytes_per_size_;
  const GiveBack give_back_;
  std::atomic<int> emptied_{0};
  std::mutex mutex_;  // Taken before a shelf's.
  std::vector<std::shared_ptr<Shelf>> shelves_;
};

}  // namespace gdrpc
