// Notes a signal, and raises it later.
#include "runner/schedule/interrupt.hpp"

#include <atomic>
#include <csignal>

namespace attncheck::inline runner {
namespace {

std::atomic<int> received = 0;

void note(int signal) {
  received = signal;
  // `timeout` sends SIGTERM twice, to the command and to its group, so only Ctrl-C is counted.
  std::signal(SIGINT, SIG_DFL);
}

void handle_with(void (*handler)(int)) {
  for (const int signal : {SIGINT, SIGTERM}) {
    // A job in the background ignores Ctrl-C, and goes on doing so.
    if (std::signal(signal, handler) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
}

}  // namespace

DeferredInterrupt::DeferredInterrupt() { handle_with(note); }

DeferredInterrupt::~DeferredInterrupt() {
  handle_with(SIG_DFL);
  if (interrupted()) std::raise(received);
}

bool interrupted() { return received != 0; }

}  // namespace attncheck::inline runner
