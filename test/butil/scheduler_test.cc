// The executors that do no I/O: Scheduler, with a clock turned by hand, and WorkerPool.

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <map>
#include <random>

#include <gdrpc/butil/latch.h>
#include <gdrpc/butil/scheduler.h>
#include <gdrpc/butil/worker_pool.h>
#include <gdrpc/test/support/expect.h>

namespace gdrpc {
namespace {

using test::Eventually;

TimePoint At(int64_t ticks) { return TimePoint(Duration(ticks)); }

TEST(Scheduler, TimersMatchAModel) {
  std::mt19937 random(1);
  Scheduler scheduler;
  std::map<size_t, TimePoint> model;
  const auto earliest = [&] {
    TimePoint first = TimePoint::max();
    for (const auto& [index, when] : model) first = std::min(first, when);
    return first;
  };
  std::deque<Timer> timers;
  for (size_t i = 0; i < 64; ++i) {
    timers.emplace_back([&, i] {
      EXPECT_EQ(model.at(i), earliest());
      EXPECT_LE(model.at(i), scheduler.now());
      model.erase(i);
    });
  }
  int64_t now = 0;
  for (int step = 0; step < 20000 && !HasFailure(); ++step) {
    const size_t i = random() % timers.size();
    ASSERT_EQ(timers[i].running(), model.contains(i));
    if (const auto choice = random() % 10; choice < 7) {
      timers[i].Start(scheduler, model[i] = At(now + random() % 200));
    } else if (choice < 9) {
      timers[i].Stop();
      model.erase(i);
    } else {
      now += random() % 20;
      const bool due = earliest() <= At(now);
      ASSERT_EQ(scheduler.RunDue(At(now)), due);
      ASSERT_GT(earliest(), At(now));
    }
    // Only now and then, since asking sorts the new timers.
    if (random() % 16 != 0) continue;
    ASSERT_EQ(scheduler.NextTimer(), earliest());
  }
}

TEST(Scheduler, TasksShareAClockReadingThatFollowsTheirPosting) {
  struct Ticking : Scheduler {
    TimePoint ReadClock() const override { return At(++readings); }
    mutable int64_t readings = 0;
  } scheduler;
  std::vector<TimePoint> seen;
  const auto look = [&] { seen.push_back(scheduler.TaskTime()); };
  scheduler.Post(look);
  scheduler.Post([&] {
    look();
    scheduler.Post(look);
  });
  scheduler.RunDue(At(0));
  EXPECT_EQ(seen, (std::vector{At(1), At(1), At(2)}));
}

TEST(Scheduler, ATimerMayDestroyItselfAndOthers) {
  Scheduler scheduler;
  std::string log;
  auto other = std::make_unique<Timer>([&] { log += "other"; });
  std::unique_ptr<Timer> self;
  self = std::make_unique<Timer>([&] {
    self.reset();
    other.reset();
    log += "self";
  });
  self->Start(scheduler, At(1));
  other->Start(scheduler, At(2));
  scheduler.RunDue(At(5));
  EXPECT_EQ(log, "self");
}

TEST(Scheduler, WorkThatRenewsItselfLetsTheTurnEnd) {
  Scheduler scheduler;
  int expiries = 0;
  int tasks = 0;
  Timer timer([&] {
    if (++expiries < 1000) timer.Start(scheduler, scheduler.now());
  });
  std::function<void()> again = [&] {
    if (++tasks < 1000) scheduler.Post(again);
  };
  timer.Start(scheduler, At(0));
  scheduler.Post(again);
  scheduler.RunDue(At(0));
  EXPECT_LT(expiries, 100);
  EXPECT_LT(tasks, 100);
  while (scheduler.RunDue(At(0))) {
  }
  EXPECT_EQ(expiries, 1000);
  EXPECT_EQ(tasks, 1000);
}

TEST(Scheduler, TimersAndDeferredsMayOutliveIt) {
  Timer timer([] {});
  Deferred deferred([] { ADD_FAILURE(); });
  {
    Scheduler scheduler;
    timer.Start(scheduler, After(At(5), Duration::max()));
    deferred.Request(scheduler);
    EXPECT_EQ(scheduler.NextTimer(), TimePoint::max());
  }
  EXPECT_FALSE(timer.running());
}

TEST(Scheduler, DeferredRunsOnceAfterTheTasksOfItsRound) {
  Scheduler scheduler;
  std::string log;
  Deferred write([&] { log += "write "; });
  Deferred withdrawn([&] { log += "withdrawn "; });
  scheduler.Post([&] {
    write.Request(scheduler);
    withdrawn.Request(scheduler);
    scheduler.Post([&] {
      write.Request(scheduler);
      withdrawn.Withdraw();
      log += "second ";
    });
    log += "first ";
  });
  EXPECT_TRUE(scheduler.HasTasks());
  EXPECT_TRUE(scheduler.RunDue(At(0)));
  EXPECT_EQ(log, "first second write ");
  EXPECT_FALSE(scheduler.HasTasks());
  EXPECT_FALSE(scheduler.RunDue(At(0)));
}

TEST(Scheduler, ADeferredMayRequestAndWithdrawOthers) {
  Scheduler scheduler;
  std::string log;
  Deferred kept([&] { log += "kept "; });
  Deferred dropped([&] { log += "dropped "; });
  Deferred first([&] {
    dropped.Request(scheduler);
    kept.Request(scheduler);
    scheduler.Post([&] { dropped.Withdraw(); });
  });
  first.Request(scheduler);
  scheduler.RunDue(At(0));
  EXPECT_EQ(log, "kept ");
}

TEST(Scheduler, RunsEachThreadsPostsInOrder) {
  constexpr int kPosts = 5000;
  Scheduler scheduler;
  int next[3] = {};
  std::vector<std::thread> threads;
  for (int& mine : next) {
    threads.emplace_back([&] {
      for (int i = 0; i < kPosts; ++i) {
        scheduler.Post([&, i] { EXPECT_TRUE(mine++ == i && scheduler.IsCurrent()); });
      }
    });
  }
  EXPECT_TRUE(Eventually([&] {
    scheduler.RunDue(At(0));
    return next[0] + next[1] + next[2] == 3 * kPosts;
  }));
  EXPECT_FALSE(Scheduler::AnyIsCurrent());
  for (std::thread& thread : threads) thread.join();
}

TEST(StartThread, NamesTheThreadAndKeepsSignalsFromIt) {
  const auto blocked = [](int signal) {
    sigset_t mask;
    pthread_sigmask(SIG_BLOCK, nullptr, &mask);
    return sigismember(&mask, signal) == 1;
  };
  const bool before = blocked(SIGINT);
  test::Must(StartThread("a-name-that-is-too-long", [&] {
    char name[16] = {};
    pthread_getname_np(pthread_self(), name, sizeof(name));
    EXPECT_STREQ(name, "a-name-that-is-");
    EXPECT_TRUE(blocked(SIGINT));
    EXPECT_FALSE(blocked(SIGSEGV));
  })).join();
  EXPECT_EQ(blocked(SIGINT), before);
}

TEST(WorkerPool, BlockedTasksHoldUpNoOtherUntilTheLimit) {
  Latch release;
  std::atomic<int> started = 0;
  std::atomic<int> running = 0;
  WorkerPool pool("worker", 4);
  for (int i = 0; i < 20; ++i) {
    pool.Post([&] {
      EXPECT_LE(++running, 4);
      EXPECT_TRUE(pool.IsCurrent());
      ++started;
      release.Wait();
      --running;
    });
  }
  EXPECT_TRUE(Eventually([&] { return started >= 4; }));
  EXPECT_FALSE(pool.IsCurrent());
  release.Open();
  pool.Stop();
  EXPECT_EQ(started, 20);
  EXPECT_FALSE(pool.Post([] { ADD_FAILURE(); }));
}

TEST(WorkerPool, TasksMayWaitForTasksTheyPost) {
  WorkerPool pool("worker", 16);
  int deepest = 0;
  std::function<void(int)> nest = [&](int depth) {
    Latch done;
    pool.Post([&] {
      deepest = depth;
      if (depth < 6) nest(depth + 1);
      done.Open();
    });
    done.Wait();
  };
  for (int round = 0; round < 200; ++round) {
    nest(1);
    ASSERT_EQ(std::exchange(deepest, 0), 6);
  }
}

TEST(WorkerPool, StopFinishesTasksThatWaitForOneAnother) {
  for (int round = 0; round < 50; ++round) {
    Latch second_ran;
    std::atomic<bool> first_ended = false;
    WorkerPool pool("worker", 2);
    pool.Post([&] {
      second_ran.Wait();
      first_ended = true;
    });
    pool.Post([&] { second_ran.Open(); });
    const auto stop = [&] {
      pool.Stop();
      EXPECT_TRUE(first_ended);
    };
    std::thread rival(stop);
    stop();
    rival.join();
  }
}

}  // namespace
}  // namespace gdrpc
