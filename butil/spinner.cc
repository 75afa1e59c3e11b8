#include <algorithm>

#include <gdrpc/butil/spinner.h>

namespace gdrpc {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

// A yield that takes this long has let another thread run, perhaps the very one that is awaited.
constexpr Duration kSharedYield = 1500ns;
// The kernel may hand the core straight back although others wait, so one quick yield proves
// little.
constexpr int kYieldsToFeelAlone = 8;
// A yield that takes this long has lost the core to something that computes. A sleeping thread gets
// it back sooner than a spinning one, so spinning stops, for longer each time that this recurs.
constexpr Duration kCrowdedYield = 1ms;
constexpr Duration kShortestCrowdedTime = 4ms;
constexpr Duration kLongestCrowdedTime = 256ms;

}  // namespace

void Spinner::OnYielded(TimePoint start, TimePoint end) {
  last_yield_ = end;
  if (end - start >= kSharedYield) {
    patience_ = kPatienceShared;
    yields_alone_ = 0;
  } else if (patience_ == kPatienceShared && ++yields_alone_ == kYieldsToFeelAlone) {
    patience_ = kPatienceAlone;
  }
  if (end - start >= kCrowdedYield) {
    const bool recurs = start < crowded_until_ + crowded_time_;
    crowded_time_ =
        recurs ? std::min(4 * crowded_time_, kLongestCrowdedTime) : kShortestCrowdedTime;
    crowded_until_ = end + crowded_time_;
  }
}

}  // namespace gdrpc
