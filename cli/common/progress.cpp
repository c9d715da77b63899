// A progress bar on standard error.
#include "cli/common/progress.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "fixtures/text.hpp"

namespace attncheck {

ProgressBar::ProgressBar()
    : enabled_(isatty(STDERR_FILENO) != 0 && spdlog::get_level() == spdlog::level::info) {}

void ProgressBar::show(double share, const std::string& status) {
  constexpr int kCells = 24;
  constexpr std::chrono::milliseconds kRedraw(100);  // more often would slow small cases down
  const auto now = std::chrono::steady_clock::now();
  if (!enabled_ || (visible_ && now - drawn_ < kRedraw)) return;
  std::string line = fmt::format("[{:<{}}] {:3.0f}%  {}", std::string(size_t(share * kCells), '#'),
                                 kCells, 100 * share, printable(status));
  winsize window{};
  ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
  if (window.ws_col > 0) line.resize(std::min<size_t>(line.size(), window.ws_col - 1));
  fmt::print(stderr, "\r{}\x1b[K", line);
  visible_ = true;
  drawn_ = now;
}

void ProgressBar::clear() {
  if (visible_) std::fputs("\r\x1b[K", stderr);
  visible_ = false;
}

}  // namespace attncheck
