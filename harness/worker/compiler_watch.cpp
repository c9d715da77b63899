// Samples the program counter, as a profiler does, and looks it up among the loaded libraries.
#include "harness/worker/compiler_watch.hpp"

#include <link.h>
#include <sys/time.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>

namespace attncheck::inline harness {
namespace {

using namespace std::chrono_literals;

// The driver's compilers, and the two of the Toolkit that a plugin may call.
constexpr std::array<std::string_view, 5> kCompilers{"libnvidia-ptxjitcompiler.",
                                                     "libnvidia-gpucomp.", "libnvidia-nvvm",
                                                     "libnvrtc.", "libnvJitLink."};
constexpr auto kLookEvery = 100ms;  // a shorter call is never interrupted

std::atomic<uintptr_t> sampled_address;

// The timer counts CPU time, so its signal goes to a thread that is running, and not to one that
// waits in a system call.
void request_sample() {
  struct sigaction action{};
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  action.sa_sigaction = [](int, siginfo_t*, void* context) {
    const mcontext_t& registers = static_cast<ucontext_t*>(context)->uc_mcontext;
#ifdef __aarch64__
    sampled_address = registers.pc;
#else
    sampled_address = registers.gregs[REG_RIP];
#endif
  };
  sigaction(SIGPROF, &action, nullptr);
  const itimerval once{.it_value = {.tv_usec = 1000}};
  setitimer(ITIMER_PROF, &once, nullptr);
}

// Whether a compiler is loaded, and holds the address if one is given. dladdr would wait for a
// dlopen that is under way, and a plugin may compile while it loads.
bool finds_compiler(std::optional<uintptr_t> address) {
  const auto matches = [](dl_phdr_info* library, size_t, void* data) -> int {
    const auto& wanted = *static_cast<std::optional<uintptr_t>*>(data);
    const std::string_view path = library->dlpi_name;
    const std::string_view file = path.substr(path.rfind('/') + 1);
    const auto holds = [&](const ElfW(Phdr) & part) {
      return !wanted || *wanted - (library->dlpi_addr + part.p_vaddr) < part.p_memsz;
    };
    return std::ranges::any_of(kCompilers, [&](auto name) { return file.starts_with(name); }) &&
           std::ranges::any_of(std::span(library->dlpi_phdr, library->dlpi_phnum), holds);
  };
  return dl_iterate_phdr(matches, &address) != 0;
}

}  // namespace

CompilerWatch::CompilerWatch(std::function<void()> on_compiling)
    : on_compiling_(std::move(on_compiling)),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void CompilerWatch::watch(const std::stop_token& stop) const {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any stopped;
  while (!stopped.wait_for(lock, stop, kLookEvery, [&] { return stop.stop_requested(); })) {
    const auto lasted = Clock::now() - began_.load();
    if (lasted < kLookEvery || !finds_compiler(std::nullopt)) continue;
    if (finds_compiler(sampled_address.exchange(0))) on_compiling_();
    request_sample();
  }
}

}  // namespace attncheck::inline harness
