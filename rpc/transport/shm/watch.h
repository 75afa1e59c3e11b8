#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <gdrpc/butil/event_loop.h>
#include <gdrpc/rpc/transport/shm/ring.h>

namespace gdrpc::shm {

// Polls all the rings of one loop. Looking at one is a single load, a thousandth of what a wake-up
// costs, so a ring stays watched through long pauses as long as the loop has other work.
//
// To sleep, an end sets its flag and then looks once more. Its peer writes and then looks at the
// flag. So one of them sees the other.
class Watch final : public std::enable_shared_from_this<Watch>, private Poller {
 public:
  class Member {
   public:
    // Returns whether there was anything to do.
    virtual bool Serve() = 0;
    // What Serve waits for, or no word if it has work in any case.
    virtual NextRecord Awaited() const = 0;
    // Whether nothing can be done until the peer has read or written.
    virtual bool CanSleep() = 0;
    // Whether the peer will write before long.
    virtual bool ExpectsPeer() const = 0;

   protected:
    explicit Member(std::atomic<uint64_t>& asleep) : asleep_(asleep) {}
    ~Member() = default;

   private:
    friend class Watch;
    static constexpr size_t kUnwatched = SIZE_MAX;
    std::atomic<uint64_t>& asleep_;
    size_t index_ = kUnwatched;
  };

  explicit Watch(EventLoop& loop) : loop_(loop) {}
  ~Watch() { loop_.StopPolling(this); }

  // The member is watched from now on, for what it now awaits.
  void Wake(Member& member);
  // Also from within Serve.
  void Remove(Member& member);

 private:
  struct Entry {
    NextRecord awaited;
    Member* member;
    TimePoint last_active;
  };

  bool Poll() override;
  void Arm() override;
  void PutToSleep(TimePoint inactive_since);

  EventLoop& loop_;
  std::vector<Entry> entries_;
  size_t next_ = 0;
  TimePoint next_review_;
};

// Gives each loop of a runtime its one watch. Thread-safe.
class Watches {
 public:
  // On that loop.
  std::shared_ptr<Watch> Of(EventLoop& loop);

 private:
  std::mutex mutex_;
  std::map<const EventLoop*, std::weak_ptr<Watch>> watches_;
};

}  // namespace gdrpc::shm
