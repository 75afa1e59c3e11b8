#include <gdrpc/butil/error.h>
#include <gdrpc/butil/worker_pool.h>
#include <gdrpc/gpu/stream_watcher.h>

namespace gdrpc {
namespace {

Status Stopping() {
  return Error(Code::kStopping, "the runtime stopped before the stream's work had ended");
}

}  // namespace

Status StreamWatcher::Watch(std::unique_ptr<StreamMark> mark, MemorySpace::Done done) {
  const std::unique_lock lock = pacer_.Lock();
  if (stopping_) return Stopping();
  if (!thread_.joinable()) {
    GDRPC_ASSIGN_OR_RETURN(thread_, StartThread("gdrpc-streams", [this] { ThreadMain(); }));
  }
  inbox_.push_back({std::move(mark), std::move(done)});
  pacer_.Ring();
  return {};
}

void StreamWatcher::Stop() {
  const std::lock_guard only_one(joining_);
  {
    const std::unique_lock lock = pacer_.Lock();
    stopping_ = true;
    pacer_.Ring();
  }
  if (thread_.joinable()) thread_.join();
}

void StreamWatcher::ThreadMain() {
  for (;;) {
    const bool rung = pacer_.rung();
    if (rung) {
      const std::unique_lock lock = pacer_.Answer();
      for (Watched& watched : inbox_) {
        const uint64_t stream = watched.mark->stream_id();
        queues_[stream].Push(std::move(watched));
      }
      inbox_.clear();
      if (stopping_) break;
    }
    if (Poll() || rung) {
      pacer_.Reset();
    } else {
      pacer_.Pause(/*polling=*/!queues_.empty());
    }
  }
  for (auto& [stream, queue] : queues_) {
    while (!queue.empty()) queue.Pop().done(Stopping());
  }
}

bool StreamWatcher::Poll() {
  bool any = false;
  for (auto entry = queues_.begin(); entry != queues_.end();) {
    Ring<Watched>& queue = entry->second;
    while (!queue.empty()) {
      const Result<bool> reached = queue.front().mark->Reached();
      if (reached.ok() && !*reached) break;
      queue.Pop().done(reached.status());
      any = true;
    }
    entry = queue.empty() ? queues_.erase(entry) : std::next(entry);
  }
  return any;
}

}  // namespace gdrpc
