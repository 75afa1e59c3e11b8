#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

namespace gdrpc {

// A growing first-in, first-out queue that allocates nothing while empty or in steady state.
// Growing moves the items.
template <typename T>
class Ring {
 public:
  Ring() = default;
  // These leave `other` empty.
  Ring(Ring&& other) noexcept { *this = std::move(other); }
  Ring& operator=(Ring&& other) noexcept {
    items_ = std::exchange(other.items_, {});
    head_ = std::exchange(other.head_, 0);
    size_ = std::exchange(other.size_, 0);
    mask_ = std::exchange(other.mask_, 0);
    return *this;
  }
  Ring(const Ring&) = default;
  Ring& operator=(const Ring&) = default;

  bool empty() const { return size_ == 0; }
  size_t size() const { return size_; }
  T& operator[](size_t index) { return items_[(head_ + index) & mask_]; }
  const T& operator[](size_t index) const { return items_[(head_ + index) & mask_]; }
  T& front() { return items_[head_]; }
  T& back() { return (*this)[size_ - 1]; }

  T& Push(T item) {
    if (size_ == items_.size()) Grow();
    return (*this)[size_++] = std::move(item);
  }

  T Pop() {
    T item = std::move(items_[head_]);
    head_ = (head_ + 1) & mask_;
    --size_;
    return item;
  }

 private:
  void Grow() {
    std::vector<T> larger(std::max<size_t>(8, 2 * size_));
    for (size_t i = 0; i < size_; ++i) larger[i] = std::move((*this)[i]);
    items_ = std::move(larger);
    head_ = 0;
    mask_ = items_.size() - 1;
  }

  std::vector<T> items_;
  size_t head_ = 0;
  size_t size_ = 0;
  size_t mask_ = 0;
};

}  // namespace gdrpc
