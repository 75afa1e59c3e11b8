#include <unistd.h>

#include <iostream>
#include <string>

#include <fmt/core.h>

#include <gdrpc/butil/units.h>
#include <gdrpc/example/weight_sync/progress_bar.h>

namespace gdrpc::weights {

ProgressBar::ProgressBar(size_t total) : total_(total), on_terminal_(isatty(STDERR_FILENO) != 0) {
  Show(0);
}

ProgressBar::~ProgressBar() {
  if (on_terminal_) std::cerr << '\n';
}

void ProgressBar::Show(size_t done) {
  constexpr size_t kWidth = 40;
  const size_t percent = 100 * done / total_;
  const std::string figures =
      fmt::format("{:3}%  {} of {}", percent, FormatSize(done), FormatSize(total_));
  if (on_terminal_) {
    const std::string bar(kWidth * done / total_, '#');
    std::cerr << fmt::format("\r[{:<{}}] {}\x1b[K", bar, kWidth, figures);
  } else if (percent / 10 > shown_percent_ / 10) {
    std::cerr << fmt::format("pushed {}\n", figures);
  }
  shown_percent_ = percent;
}

}  // namespace gdrpc::weights
