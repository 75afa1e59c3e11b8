#pragma once

#include <cstddef>

namespace gdrpc::weights {

// Shows on stderr how many bytes are done: as a bar on a terminal, else as a line for every tenth.
class ProgressBar {
 public:
  explicit ProgressBar(size_t total);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  // Ends the bar's line, so that an error gets its own.
  ~ProgressBar();

  void Show(size_t done);

 private:
  const size_t total_;
  const bool on_terminal_;
  size_t shown_percent_ = 0;
};

}  // namespace gdrpc::weights
