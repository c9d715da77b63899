// Starts workers in the background, and hands them out.
#include "harness/reserve.hpp"

#include <algorithm>
#include <cstdlib>
#include <future>
#include <list>
#include <mutex>

#include "harness/python.hpp"

namespace attncheck::inline harness {
namespace {

// Each holds half a gigabyte of a GPU until it is used or the run ends.
constexpr int kMostOfOneCommand = 3;
constexpr size_t kMost = 6;

struct Starting {
  std::vector<std::string> command;
  std::future<std::unique_ptr<Worker>> worker;
};

struct Reserve {
  std::mutex mutex;
  std::list<Starting> workers;  // the oldest first
};

Reserve& reserve() {
  static Reserve only;
  return only;
}

}  // namespace

std::unique_ptr<Worker> unused_worker(const std::vector<std::string>& command) {
  std::future<std::unique_ptr<Worker>> started;
  {
    auto& [mutex, workers] = reserve();
    const std::lock_guard lock(mutex);
    const auto found = std::ranges::find(workers, command, &Starting::command);
    if (found != workers.end()) {
      started = std::move(found->worker);
      workers.erase(found);
    }
  }
  return started.valid() ? started.get() : std::make_unique<Worker>(command);
}

void fill_reserve(const std::vector<std::string>& command) {
  if (!python_declarations(command)) return;
  // A start uses other statics, such as the fork servers, so it must end before they do.
  [[maybe_unused]] static const int registered = std::atexit(await_reserve);
  auto& [mutex, workers] = reserve();
  const std::lock_guard lock(mutex);
  while (std::ranges::count(workers, command, &Starting::command) < kMostOfOneCommand) {
    const auto start = [command] { return std::make_unique<Worker>(command); };
    workers.push_back({.command = command, .worker = std::async(std::launch::async, start)});
  }
  while (workers.size() > kMost) workers.pop_front();
}

void await_reserve() {
  auto& [mutex, workers] = reserve();
  const std::lock_guard lock(mutex);
  for (const Starting& x : workers) x.worker.wait();
}

}  // namespace attncheck::inline harness
