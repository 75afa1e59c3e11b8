#include <atomic>
#include <functional>
#include <thread>

#include <gdrpc/butil/dispatcher.h>
#include <gdrpc/test/support/expect.h>

namespace gdrpc {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using test::Eventually;

// A loop that dispatches a steady stream of `work`, and calls `when_lent` on each lent turn.
class Stream final : private Poller {
 public:
  explicit Stream(size_t workers) : pool("worker", workers) {}
  ~Stream() {
    Pause();
    EXPECT_TRUE(Eventually([&] { return ran == posted; }));
    pool.Stop();
    loop->Stop();
  }

  void Start() {
    loop->Post([this] { loop->StartPolling(this); });
  }
  void Pause() {
    OnLoop([this] { loop->StopPolling(this); });
  }
  void OnLoop(const std::function<void()>& body) const {
    Latch done;
    loop->Post([&] {
      body();
      done.Open();
    });
    done.Wait();
  }

  std::function<void()> work = [] {};
  std::function<void()> when_lent = [] {};
  std::atomic<int> posted = 0;
  std::atomic<int> ran = 0;
  std::atomic<bool> was_lent = false;

  const std::shared_ptr<EventLoop> loop = test::Must(EventLoop::Start("loop", 50us));
  WorkerPool pool;
  Dispatcher dispatcher{*loop, pool};

 private:
  bool Poll() override {
    if (loop->is_lent()) {
      was_lent = true;
      when_lent();
    }
    if (posted - ran >= 100) return true;
    ++posted;
    EXPECT_TRUE(dispatcher.Post([this] {
      EXPECT_TRUE(pool.IsCurrent() && !Scheduler::AnyIsCurrent());
      work();
      ++ran;
    }));
    return true;
  }
  void Arm() override {}
};

TEST(Dispatcher, AWorkerBorrowsTheLoopOnlyWhileQuickTasksKeepComing) {
  std::atomic<bool> on_pool = false;
  Stream stream(4);
  stream.when_lent = [&] { on_pool = stream.pool.IsCurrent(); };
  stream.Start();
  EXPECT_TRUE(Eventually([&] { return on_pool.load(); }));
  stream.Pause();
  EXPECT_TRUE(Eventually([&] {
    bool lent = true;
    stream.OnLoop([&] { lent = stream.loop->is_lent(); });
    return !lent;
  }));
}

TEST(Dispatcher, SlowTasksNeverGetTheLoopAndRunInParallel) {
  std::atomic<int> running = 0;
  std::atomic<bool> overlapped = false;
  Stream stream(200);
  stream.work = [&] {
    if (++running >= 4) overlapped = true;
    std::this_thread::sleep_for(200us);
    --running;
  };
  stream.Start();
  EXPECT_TRUE(Eventually([&] { return stream.ran > 500 && overlapped; }));
  EXPECT_FALSE(stream.was_lent);
}

TEST(Dispatcher, W5_ATaskThatBlocksTheBorrowerHoldsUpNeitherItsBatchNorTheLoop) {
  bool trying = false;  // The loop's.
  std::atomic<bool> blocking = false;
  std::atomic<int> followers = 0;
  std::atomic<int> followers_due = 0;
  Latch release;
  Stream stream(200);
  stream.when_lent = [&] {
    if (std::exchange(trying, true)) return;
    stream.dispatcher.Post([&, borrower = std::this_thread::get_id()] {
      if (std::this_thread::get_id() == borrower) {
        blocking = true;
        release.Wait();
      } else {
        stream.loop->Post([&] { trying = false; });
      }
    });
    ++followers_due;
    stream.dispatcher.Post([&] { ++followers; });
  };
  stream.Start();
  EXPECT_TRUE(Eventually([&] { return blocking.load(); }));
  const int target = stream.ran + 1000;
  EXPECT_TRUE(Eventually([&] { return followers == followers_due && stream.ran > target; }));
  release.Open();
}

TEST(Dispatcher, TheBorrowerGivesWayWhenThePoolNeedsItsThread) {
  std::atomic<bool> asked = false;
  Latch ran;
  Latch release;
  Stream stream(8);
  stream.when_lent = [&] {
    if (asked.exchange(true)) return;
    for (int i = 0; i < 7; ++i) stream.pool.Post([&] { release.Wait(); });
    stream.pool.Post([&] { ran.Open(); });
  };
  stream.Start();
  ran.Wait();
  release.Open();
}

}  // namespace
}  // namespace gdrpc
