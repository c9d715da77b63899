// A child process with a channel on its standard input, and everything that it prints kept. It is
// killed, with its own children, when this process ends in any way.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "harness/channel.hpp"

namespace attncheck::inline harness {

class Process {
 public:
  // Throws EnvironmentError when the program cannot be started. With `standard_output`, that
  // file gets the program's standard output, and `output` has only its standard error.
  explicit Process(const std::vector<std::string>& command, const Fd* standard_output = nullptr);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { stop(0); }

  Channel& channel() { return channel_; }
  // The end of what it printed since the last call of this.
  std::string output();
  // Lets it end by itself for that long, then kills it and its children. Returns the wait status.
  int stop(double seconds);

 private:
  pid_t pid_ = 0;
  std::optional<int> status_;
  Channel channel_;
  Fd lifeline_;  // the end of a pipe whose closing kills the child
  Fd output_;
  off_t output_read_ = 0;
};

// As in "was killed by signal 11 (Segmentation fault)".
std::string describe_status(int status);

}  // namespace attncheck::inline harness
