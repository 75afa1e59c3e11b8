#pragma once

#include <cstddef>

namespace gdrpc {

// A bounded, per-thread stack of spare objects, so that the hot path makes no heap allocation.
// `Dispose` frees those that do not fit, and the rest when the thread ends.
template <typename T, size_t kCapacity, void (*Dispose)(T*), int kTag = 0>
class ThreadFreeList {
 public:
  // Null if this thread has none.
  static T* Pop() {
    Stack& stack = stack_;
    return stack.size == 0 ? nullptr : stack.items[--stack.size];
  }

  static void Push(T* item) {
    Stack& stack = stack_;
    if (stack.size == stack.limit) return PushPastLimit(item);
    stack.items[stack.size++] = item;
  }

 private:
  // Trivially destructible, so that destructors which run after the Closer's can still use it.
  struct Stack {
    size_t size;
    size_t limit;
    bool opened;
    T* items[kCapacity];
  };
  struct Closer {
    ~Closer() {
      stack_.limit = 0;
      while (T* item = Pop()) Dispose(item);
    }
  };

  [[gnu::noinline]] static void PushPastLimit(T* item) {
    if (!Open()) return Dispose(item);
    stack_.items[stack_.size++] = item;
  }

  static bool Open() {
#ifdef __SANITIZE_ADDRESS__
    return false;  // Reuse would hide use-after-free.
#else
    if (stack_.opened) return false;
    thread_local Closer closer;
    stack_.opened = true;
    stack_.limit = kCapacity;
    return true;
#endif
  }

  static inline thread_local Stack stack_{};
};

}  // namespace gdrpc
