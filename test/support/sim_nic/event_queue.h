#pragma once

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <deque>
#include <mutex>
#include <optional>

#include <gdrpc/butil/unique_fd.h>

namespace gdrpc::sim {

// Events behind a descriptor that is readable exactly while some are queued. The world's lock
// guards it.
template <typename Event>
class EventQueue {
 public:
  // Negative if the process is out of descriptors.
  int fd() const { return fd_.get(); }

  void Push(const Event& event) {
    events_.push_back(event);
    eventfd_write(fd(), 1);
  }

  // Waits with `lock` released, unless the user has made the descriptor non-blocking. Sets errno
  // when it gives nothing.
  std::optional<Event> Take(std::unique_lock<std::mutex>& lock) {
    while (events_.empty()) {
      if ((fcntl(fd(), F_GETFL) & O_NONBLOCK) != 0) {
        errno = EAGAIN;
        return std::nullopt;
      }
      pollfd readable{fd(), POLLIN, 0};
      lock.unlock();
      const int ready = poll(&readable, 1, -1);
      lock.lock();
      if (ready < 0) return std::nullopt;
    }
    const Event event = events_.front();
    events_.pop_front();
    ClearIfEmpty();
    return event;
  }

  template <typename Predicate>
  void RemoveIf(Predicate predicate) {
    if (std::erase_if(events_, predicate) > 0) ClearIfEmpty();
  }

 private:
  void ClearIfEmpty() {
    eventfd_t count = 0;
    if (events_.empty()) eventfd_read(fd(), &count);
  }

  UniqueFd fd_{eventfd(0, EFD_CLOEXEC)};
  std::deque<Event> events_;
};

}  // namespace gdrpc::sim
