// A progress bar on standard error, when that is a terminal.
#pragma once

#include <chrono>
#include <string>

namespace attncheck {

class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { clear(); }

  void show(double share, const std::string& status);
  // Frees the line for other output.
  void clear();

 private:
  bool enabled_;
  bool visible_ = false;
  std::chrono::steady_clock::time_point drawn_;
};

}  // namespace attncheck
