#include <cstdint>
#include <cstdlib>
#include <new>

#include <gdrpc/butil/block.h>
#include <gdrpc/butil/free_list.h>

namespace gdrpc {
namespace {

// The header shares an allocation with the bytes, which start at the next aligned address.
constexpr size_t kOverhead = sizeof(Block) + IOBuf::kAlignment;

void FreeBlock(Block* block) { std::free(block); }

[[gnu::noinline]] Block* AllocateBlock(size_t capacity, void (*destroy)(Block*)) noexcept {
  if (capacity > PTRDIFF_MAX - kOverhead) return nullptr;
  void* memory = std::malloc(capacity + kOverhead);
  if (memory == nullptr) return nullptr;
  auto* block = new (memory) Block;
  auto* after = reinterpret_cast<std::byte*>(block + 1);
  block->data = after + (-reinterpret_cast<uintptr_t>(after) % IOBuf::kAlignment);
  block->capacity = capacity;
  block->destroy = destroy;
  return block;
}

template <int kSize, size_t kCached>
[[gnu::noinline]] Block* NewCachedBlock() noexcept {
  using Cache = ThreadFreeList<Block, kCached, FreeBlock, kSize>;
  Block* block = Cache::Pop();
  if (block == nullptr) return AllocateBlock(kSize, Cache::Push);
  block->references.store(1, std::memory_order_relaxed);
  block->ordinary = false;
  block->writable = true;
  return block;
}

}  // namespace

Block* NewHeapBlock(size_t size) noexcept {
  if (size <= 512) return NewCachedBlock<512, 512>();
  if (size <= 2048) return NewCachedBlock<2048, 128>();
  if (size <= 8192) return NewCachedBlock<8192, 128>();
  if (size <= 24576) return NewCachedBlock<24576, 32>();
  if (size <= 65536) return NewCachedBlock<65536, 16>();
  return AllocateBlock(size, FreeBlock);
}

}  // namespace gdrpc
