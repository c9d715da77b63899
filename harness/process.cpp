// Starts, reads and ends a child process.
#include "harness/process.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <thread>

#include "fixtures/errors.hpp"
#include "harness/fork_server.hpp"

namespace attncheck::inline harness {
namespace {

// The child leads a process group of its own.
pid_t spawn(const std::vector<std::string>& command, const Fd& input, const Fd& output,
            const Fd& errors, const Fd& lifeline) {
  std::vector<char*> arguments(command.size() + 1);
  std::transform(command.begin(), command.end(), arguments.begin(),
                 [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, input.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, output.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, errors.get(), STDERR_FILENO);
  posix_spawn_file_actions_adddup2(&files, lifeline.get(), lifeline.get());  // keeps it open
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t pid = 0;
  const int error =
      posix_spawnp(&pid, arguments[0], &files, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    throw EnvironmentError(fmt::format("cannot start {}: {}", command[0], std::strerror(error)));
  }
  return pid;
}

}  // namespace

Process::Process(const std::vector<std::string>& command, const Fd* standard_output)
    : output_(memfd_create("attncheck-output", MFD_CLOEXEC), "memfd_create") {
  std::array<int, 2> ends{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  channel_ = Channel(Fd(ends[0], "socketpair"));
  const Fd theirs(ends[1], "socketpair");
  ends = {-1, -1};
  const Fd watched(pipe2(ends.data(), O_CLOEXEC) == 0 ? ends[0] : -1, "pipe2");
  lifeline_ = Fd(ends[1], "pipe2");

  const auto forked = fork_worker(command, theirs, output_, watched);
  pid_ = forked ? *forked
                : spawn(command, theirs, standard_output ? *standard_output : output_, output_,
                        watched);
  // When the last writer of a pipe is gone, Linux signals the owner of its reading end: here the
  // child's process group. PR_SET_PDEATHSIG would miss the child's children, and would fire when
  // the thread that started the child ends.
  fcntl(watched.get(), F_SETOWN, -pid_);
  fcntl(watched.get(), F_SETSIG, SIGKILL);
  fcntl(watched.get(), F_SETFL, O_ASYNC);
}

std::string Process::output() {
  constexpr off_t kKept = 1 << 16;  // bytes: a kernel may print without end
  struct stat file{};
  fstat(output_.get(), &file);
  if (file.st_size == output_read_) return "";
  const off_t start = std::max(std::exchange(output_read_, file.st_size), file.st_size - kKept);
  std::string text(file.st_size - start, '\0');
  text.resize(std::max<ssize_t>(pread(output_.get(), text.data(), text.size(), start), 0));
  fallocate(output_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, file.st_size);
  return text;
}

int Process::stop(double seconds) {
  if (status_) return *status_;
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  channel_.close_output();
  // WNOWAIT keeps its number taken, so that the signal below can reach no stranger.
  siginfo_t ended{};
  while (Clock::now() < deadline && waitid(P_PID, pid_, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 &&
         ended.si_pid == 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  kill(-pid_, SIGKILL);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
  // Once this process adopts forked workers, it adopts the orphans of its children too.
  while (TEMP_FAILURE_RETRY(waitpid(-pid_, nullptr, 0)) > 0) {
  }
  return status_.emplace(status);
}

std::string describe_status(int status) {
  if (WIFEXITED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return fmt::format("was killed by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

}  // namespace attncheck::inline harness
