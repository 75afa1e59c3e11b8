#pragma once

namespace gdrpc {

// A base that lets an object wait in one IntrusiveList at a time, and leave it by itself.
class ListLinks {
 public:
  ListLinks() = default;
  ListLinks(const ListLinks&) = delete;
  ListLinks& operator=(const ListLinks&) = delete;

  bool linked() const { return next_ != nullptr; }
  // It must be linked.
  void Unlink() {
    next_->previous_ = previous_;
    previous_->next_ = next_;
    next_ = nullptr;
  }

 private:
  template <typename T>
  friend class IntrusiveList;

  ListLinks* next_ = nullptr;
  ListLinks* previous_ = nullptr;
};

// A first-in, first-out list that neither owns its items nor allocates.
template <typename T>
class IntrusiveList {
 public:
  IntrusiveList() { ends_.next_ = ends_.previous_ = &ends_; }
  ~IntrusiveList() {
    while (!empty()) Pop();
  }

  bool empty() const { return ends_.next_ == &ends_; }

  void Push(T* item) {
    ListLinks* const links = item;
    ListLinks* const last = ends_.previous_;
    links->next_ = &ends_;
    links->previous_ = last;
    last->next_ = ends_.previous_ = links;
  }

  // The list must not be empty.
  T* Pop() {
    ListLinks* const first = ends_.next_;
    first->Unlink();
    return static_cast<T*>(first);
  }

  // This list is empty, and `other` is not.
  void TakeAll(IntrusiveList& other) {
    ends_.next_ = other.ends_.next_;
    ends_.previous_ = other.ends_.previous_;
    ends_.next_->previous_ = ends_.previous_->next_ = &ends_;
    other.ends_.next_ = other.ends_.previous_ = &other.ends_;
  }

 private:
  ListLinks ends_;
};

}  // namespace gdrpc
