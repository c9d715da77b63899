// Shows on standard error which Phase the command is in, and how far it is.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

namespace attncheck {

inline constexpr const char* kLogPattern = "%^%l%$: %v";

// On a terminal it redraws one line. Anywhere else it adds a line now and then, more seldom as the
// run goes on. It has its own thread, so that it moves while a slow call blocks.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

 private:
  void keep_showing();

  std::condition_variable ending_;
  bool ended_ = false;
  std::thread thread_;
};

// Wipes the line off a terminal, and keeps it off until the lock is released.
[[nodiscard]] std::unique_lock<std::mutex> hide_progress();

double seconds_of_command();

}  // namespace attncheck
