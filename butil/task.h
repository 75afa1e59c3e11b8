#pragma once

#include <type_traits>
#include <utility>

namespace gdrpc {

// Work that can wait in one queue at a time without an allocation.
class Task {
 public:
  virtual void Run() = 0;

  Task* next_task = nullptr;  // Belongs to the queue that holds the task.

 protected:
  ~Task() = default;
};

// A task that runs a callable and then deletes itself.
template <typename F>
class ClosureTask final : public Task {
 public:
  explicit ClosureTask(F function) : function_(std::move(function)) {}
  void Run() override {
    function_();
    delete this;
  }

 private:
  F function_;
};

// A first-in, first-out list of tasks, for one thread at a time.
class TaskQueue {
 public:
  bool empty() const { return head_ == nullptr; }

  void Push(Task* task) {
    task->next_task = nullptr;
    (head_ == nullptr ? head_ : tail_->next_task) = task;
    tail_ = task;
  }

  // Null if empty.
  Task* Pop() { return head_ == nullptr ? nullptr : std::exchange(head_, head_->next_task); }

 private:
  Task* head_ = nullptr;
  Task* tail_ = nullptr;
};

// Runs tasks somewhere. Thread-safe.
class Executor {
 public:
  virtual ~Executor() = default;

  // False, with the task untouched, once the executor has stopped.
  [[nodiscard]] virtual bool PostTask(Task* task) = 0;

  // False, with the callable destroyed, once the executor has stopped.
  template <typename F>
  bool Post(F&& function) {
    auto* task = new ClosureTask<std::decay_t<F>>(std::forward<F>(function));
    if (PostTask(task)) return true;
    delete task;
    return false;
  }
};

}  // namespace gdrpc
