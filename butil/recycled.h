#pragma once

#include <cstddef>
#include <new>

#include <gdrpc/butil/free_list.h>

namespace gdrpc {

// A base for a final class `T` that is made once for each call: it takes its memory from a
// per-thread list instead of the heap.
template <typename T>
class Recycled {
 public:
  static void* operator new(size_t size) {
    void* memory = Spares::Pop();
    return memory != nullptr ? memory : ::operator new(size);
  }
  static void operator delete(void* memory) { Spares::Push(static_cast<Spare*>(memory)); }

 private:
  struct Spare;
  static void Dispose(Spare* memory) { ::operator delete(memory); }
  using Spares = ThreadFreeList<Spare, 256, Dispose>;
};

}  // namespace gdrpc
