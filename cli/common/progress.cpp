// The progress line.
#include "cli/common/progress.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "cli/common/console.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

constexpr std::chrono::milliseconds kRedraw(100);
constexpr int kBarCells = 16;
constexpr size_t kLongestWord = 32;  // a kernel's whole path would push the rest off the line

// In a log, the pause after a line is a share of the time so far, which gives 20 lines in ten
// minutes. CI services end a job that has been silent for ten.
constexpr double kFirstLineSeconds = 1;
constexpr double kPauseShare = 1.0 / 3;
constexpr double kLeastPause = 3;
constexpr double kLongestPause = 300;

constexpr const char* kWipe = "\x1b[K";  // the rest of the terminal's line

const auto kStart = std::chrono::steady_clock::now();
std::mutex line_mutex;
bool line_is_visible = false;

std::string describe(const Phase::State& phase) {
  std::string text = phase.name;
  for (const std::string& word : split(phase.detail)) {
    const bool cut = word.size() > kLongestWord;
    text += cut ? " ..." + word.substr(word.size() - kLongestWord) : " " + word;
  }
  if (phase.share) return text + fmt::format(", {:.0f}%", 100 * *phase.share);
  return text + (phase.calls > 0 ? ", " + counted(phase.calls, "call") : "");
}

// The present phase, and the one that it interrupts, as in "compiling; probing k, 12 calls".
std::string describe(const std::list<Phase::State>& live) {
  std::string text = fmt::format("{:.0f} s, {}", seconds_of_command(), describe(live.back()));
  const auto outer = std::find_if(live.rbegin(), live.rend(),
                                  [&](const auto& x) { return x.name != live.back().name; });
  if (outer != live.rend() && (outer->share || live.back().detail.empty()))
    text += "; " + describe(*outer);
  return printable(text);
}

// It leaves the cursor at the start of the line, where a message of the log can wipe it.
void draw(const std::list<Phase::State>& live) {
  size_t full = 0;
  for (const Phase::State& phase : live)
    full = phase.share ? size_t(*phase.share * kBarCells) : full;
  std::string line = fmt::format("[{:<{}}] {}", std::string(full, '#'), kBarCells, describe(live));
  winsize window{};
  ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
  if (window.ws_col > 0) line.resize(std::min<size_t>(line.size(), window.ws_col - 1));
  std::fputs((line + kWipe + "\r").c_str(), stderr);
  line_is_visible = true;
}

// --verbose logs too much for a line to stay in view.
bool redraws() { return isatty(STDERR_FILENO) != 0 && !spdlog::should_log(spdlog::level::debug); }

void wipe() {
  if (std::exchange(line_is_visible, false)) std::fputs(kWipe, stderr);
}

}  // namespace

Progress::Progress() {
  if (!spdlog::should_log(spdlog::level::info)) return;
  if (redraws()) spdlog::set_pattern(std::string(kWipe) + kLogPattern);
  thread_ = std::thread([this] { keep_showing(); });
}

Progress::~Progress() {
  if (!thread_.joinable()) return;
  {
    const auto lock = hide_progress();
    ended_ = true;
  }
  ending_.notify_one();
  thread_.join();
}

void Progress::keep_showing() {
  double due = kFirstLineSeconds;
  std::unique_lock lock(line_mutex);
  while (!ending_.wait_for(lock, kRedraw, [&] { return ended_; })) {
    const auto live = Phase::live();
    const double now = seconds_of_command();
    if (live.empty()) {
      wipe();
    } else if (redraws()) {
      draw(live);
    } else if (now >= due) {
      std::fputs(("progress: " + describe(live) + "\n").c_str(), stderr);
      due = now + std::clamp(kPauseShare * now, kLeastPause, kLongestPause);
    }
  }
}

std::unique_lock<std::mutex> hide_progress() {
  std::unique_lock lock(line_mutex);
  wipe();
  return lock;
}

double seconds_of_command() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - kStart).count();
}

}  // namespace attncheck
