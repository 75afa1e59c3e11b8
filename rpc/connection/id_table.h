#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace gdrpc {

// Finds calls by their `id`, chained through their `next_in_table`, so that adding one allocates
// nothing. It does not own them. Ids may repeat, as a stock peer's can.
template <typename T>
class IdTable {
 public:
  bool empty() const { return size_ == 0; }

  void Add(T* item) {
    if (++size_ > buckets_.size()) Grow();
    item->next_in_table = std::exchange(Bucket(item->id), item);
  }

  // The item must be in the table.
  void Remove(T* item) {
    T** link = &Bucket(item->id);
    while (*link != item) link = &(*link)->next_in_table;
    *link = item->next_in_table;
    --size_;
  }

  T* Find(uint64_t id) {
    T* item = empty() ? nullptr : Bucket(id);
    while (item != nullptr && item->id != id) item = item->next_in_table;
    return item;
  }

  std::vector<T*> All() const {
    std::vector<T*> all;
    for (T* item : buckets_) {
      for (; item != nullptr; item = item->next_in_table) all.push_back(item);
    }
    return all;
  }

 private:
  T*& Bucket(uint64_t id) { return buckets_[id * 0x9e3779b97f4a7c15 >> (64 - bits_)]; }

  void Grow() {
    const std::vector<T*> all = All();
    bits_ += 2;
    buckets_.assign(size_t{1} << bits_, nullptr);
    for (T* item : all) item->next_in_table = std::exchange(Bucket(item->id), item);
  }

  std::vector<T*> buckets_;
  int bits_ = 0;
  size_t size_ = 0;
};

}  // namespace gdrpc
