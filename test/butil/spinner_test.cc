#include <gtest/gtest.h>

#include <gdrpc/butil/spinner.h>

namespace gdrpc {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

constexpr Duration kLimit = 100us;

class SpinnerTest : public testing::Test {
 protected:
  void Yield(Duration took) {
    spinner_.OnYielded(now_, now_ + took);
    now_ += took;
  }

  // After some work, how long until it yields.
  Duration Patience() {
    spinner_.OnWork();
    spinner_.OnIdle(now_);
    const TimePoint start = now_;
    while (!spinner_.ShouldYield(now_)) now_ += 1us;
    return now_ - start;
  }

  Duration TimeUntilItSpinsAgain() {
    const TimePoint start = now_;
    while (spinner_.limit(now_) != kLimit) now_ += 1ms;
    return now_ - start;
  }

  Spinner spinner_{kLimit};
  TimePoint now_ = TimePoint() + 1h;
};

TEST_F(SpinnerTest, LongWorkDoesNotUseUpTheSpinTime) {
  spinner_.OnIdle(now_);
  spinner_.OnWork();
  now_ += 1s;
  EXPECT_EQ(spinner_.idle_time(now_), Duration());
  spinner_.OnIdle(now_);
  spinner_.OnIdle(now_ + 60us);
  EXPECT_EQ(spinner_.idle_time(now_ + 60us), 60us);
  EXPECT_FALSE(spinner_.ShouldSleep(now_ + kLimit - 1ns));
  EXPECT_TRUE(spinner_.ShouldSleep(now_ + kLimit));
}

TEST_F(SpinnerTest, ItYieldsSoonerWhileItSharesItsCore) {
  EXPECT_EQ(Patience(), Spinner::kPatienceAlone);
  Yield(300ns);
  EXPECT_EQ(Patience(), Spinner::kPatienceAlone);
  Yield(10us);
  EXPECT_EQ(Patience(), Spinner::kPatienceShared);
  Yield(300ns);
  EXPECT_EQ(Patience(), Spinner::kPatienceShared);
  for (int i = 0; i < 20; ++i) Yield(300ns);
  EXPECT_EQ(Patience(), Spinner::kPatienceAlone);
}

TEST_F(SpinnerTest, ItStopsSpinningForLongerWhileItsCoreStaysCrowded) {
  Yield(3ms);
  spinner_.OnIdle(now_);
  EXPECT_TRUE(spinner_.ShouldSleep(now_));
  const Duration first = TimeUntilItSpinsAgain();
  Duration last = first;
  for (int i = 0; i < 10; ++i) {
    Yield(3ms);
    last = TimeUntilItSpinsAgain();
  }
  EXPECT_GT(last, 10 * first);
  EXPECT_LT(last, 1s);

  now_ += 10s;
  Yield(3ms);
  EXPECT_EQ(TimeUntilItSpinsAgain(), first);
}

}  // namespace
}  // namespace gdrpc
