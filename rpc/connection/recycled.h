#pragma once

#include <atomic>
#include <cstddef>
#include <new>

#include <gdrpc/butil/free_list.h>

namespace gdrpc {

// A base for a final class `T` that is made once for each call: it counts references, and takes its
// memory from a per-thread list instead of the heap.
template <typename T>
class Recycled {
 public:
  static void* operator new(size_t size) {
    void* memory = Spares::Pop();
    return memory != nullptr ? memory : ::operator new(size);
  }
  static void operator delete(void* memory) { Spares::Push(static_cast<Spare*>(memory)); }

  void AddReference() { references_.fetch_add(1, std::memory_order_relaxed); }
  void DropReference() {
    if (references_.load(std::memory_order_acquire) == 1 ||
        references_.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      delete static_cast<T*>(this);
    }
  }

 private:
  struct Spare;
  static void Dispose(Spare* memory) { ::operator delete(memory); }
  using Spares = ThreadFreeList<Spare, 256, Dispose>;

  std::atomic<int> references_{1};
};

}  // namespace gdrpc
