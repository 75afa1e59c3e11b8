#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include <gdrpc/butil/ring.h>
#include <gdrpc/gpu/device_backend.h>
#include <gdrpc/gpu/poll_pacer.h>

namespace gdrpc {

// Polls marks on callers' streams from one thread, which starts with the first mark and sleeps when
// there is none. Internal and thread-safe.
class StreamWatcher {
 public:
  ~StreamWatcher() { Stop(); }

  // Calls `done` once the mark is reached. Of one stream's marks only the oldest is polled, and
  // callbacks run in order. On failure `done` never runs.
  Status Watch(std::unique_ptr<StreamMark> mark, MemorySpace::Done done);

  // Fails the callbacks that still wait, and later calls of Watch, with kStopping. Idempotent.
  void Stop();

 private:
  struct Watched {
    std::unique_ptr<StreamMark> mark;
    MemorySpace::Done done;
  };

  void ThreadMain();
  bool Poll();

  std::mutex joining_;
  PollPacer pacer_{std::chrono::microseconds(500)};  // Its lock guards the next three.
  std::vector<Watched> inbox_;
  bool stopping_ = false;
  std::thread thread_;

  // By stream, and only for the thread. None is empty.
  std::unordered_map<uint64_t, Ring<Watched>> queues_;
};

}  // namespace gdrpc
