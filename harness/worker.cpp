// The runner's side of a worker.
#include "harness/worker.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>  // stopwatch.h needs its includes
#include <spdlog/stopwatch.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>

#include "fixtures/errors.hpp"
#include "fixtures/phase.hpp"
#include "harness/python.hpp"
#include "harness/reserve.hpp"

namespace attncheck::inline harness {
namespace {

using nlohmann::json;

constexpr double kStartSeconds = 300;   // a framework on a network disk takes minutes to load
constexpr double kExitSeconds = 5;      // for a dying worker to print its last words
constexpr double kLongestBuild = 1800;  // seconds, after which even a compiler counts as hung

std::string with_last_words(const std::string& message, std::string output) {
  constexpr size_t kShown = 2000;
  output.erase(0, output.size() - std::min(output.size(), kShown));
  output.erase(output.find_last_not_of(" \n") + 1);
  return output.empty() ? message : message + "; it printed:\n" + output;
}

std::optional<Raised> read_raised(const json& reply) {
  const json& said = reply.contains("backward") ? reply["backward"] : reply;
  const std::string status = said.value("status", "");
  if (status != "unsupported" && status != "exception") return std::nullopt;
  return Raised{.message = said.value("message", ""),
                .traceback = said.value("traceback", ""),
                .stated = status == "unsupported",
                .check = said.value("check", false),
                .of_values = said.value("of_values", false),
                .tile_limit = said.value("tile_limit", false),
                .absent = said.value("absent", false)};
}

// How many processes Linux has killed for want of memory.
int64_t out_of_memory_kills() {
  std::ifstream counters("/proc/vmstat");
  std::string name;
  int64_t count = 0;
  while (counters >> name >> count) {
    if (name == "oom_kill") return count;
  }
  return 0;
}

// A worker that is still working, as on compiling a kernel, says "busy" and starts the time anew.
Reply await_reply(Process& process, double seconds, bool is_call = false) {
  std::optional<Phase> compiling;
  const spdlog::stopwatch since_asked;
  while (true) {
    const spdlog::stopwatch watch;
    const Message message = process.channel().receive(seconds);
    const json reply = json::parse(message.text, nullptr, false);
    const bool busy = reply.is_object() && reply.value("status", "") == "busy";
    if (busy && is_call && !compiling) compiling.emplace("compiling");
    if (busy && since_asked.elapsed().count() < kLongestBuild + seconds) continue;
    if (busy || message.status == Message::Status::timed_out) {
      process.stop(0);
      const std::string cause = fmt::format("no answer within {:.3g} s", seconds);
      return {.status = "hang", .message = with_last_words(cause, process.output())};
    }
    if (!reply.is_object()) {
      const std::string cause = "the worker " + describe_status(process.stop(kExitSeconds));
      return {.status = "crash", .message = with_last_words(cause, process.output())};
    }
    return {.status = reply.value("status", ""),
            .message = reply.value("message", ""),
            .json = message.text,
            .output = process.output(),
            .seconds = watch.elapsed().count(),
            .raised = read_raised(reply)};
  }
}

}  // namespace

// Without recursion: the list can be as long as a run.
History::~History() {
  while (earlier && earlier.use_count() == 1) earlier = std::move(earlier->earlier);
}

Worker::Worker(const std::vector<std::string>& command)
    : process_(command), kills_at_start_(out_of_memory_kills()) {
  Reply reply = await_reply(process_, kStartSeconds);
  if (reply.status == "tables") {
    process_.channel().send(python_tables());
    reply = await_reply(process_, kStartSeconds);
  }
  if (reply.status == "usage") throw UsageError(reply.message);
  if (reply.status == "environment") throw EnvironmentError(reply.message);
  if (reply.status != "ok") throw EnvironmentError("the kernel did not load: " + reply.message);
  declaration_ = reply.json;
}

Reply Worker::call(const std::string& line, const std::string& request, const Fd& memory,
                   double seconds) {
  auto newest = std::make_shared<History>();
  newest->line = line;
  newest->earlier = std::move(history_);
  history_ = std::move(newest);
  if (request.find("\"timing\":") != std::string::npos) await_reserve();
  process_.channel().send(request, memory.get());
  Reply reply = await_reply(process_, seconds, true);
  usable_ = reply.status != "crash" && reply.status != "hang" && reply.status != "fault";
  if (reply.status == "crash" && WTERMSIG(process_.stop(0)) == SIGKILL &&
      out_of_memory_kills() > kills_at_start_) {
    return {.status = "out_of_memory", .message = "Linux killed the worker for want of memory"};
  }
  return reply;
}

std::shared_ptr<Worker> WorkerPool::lease() {
  std::unique_ptr<Worker> worker;
  {
    std::unique_lock lock(mutex_);
    returned_.wait(lock, [&] { return free_slots_ > 0 || closed_; });
    if (closed_) throw Closed{};
    --free_slots_;
    if (!idle_.empty()) {
      worker = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  try {
    if (!worker) worker = unused_worker(command_);
  } catch (...) {
    give_back(nullptr);
    throw;
  }
  return {worker.release(), [this](Worker* used) { give_back(std::unique_ptr<Worker>(used)); }};
}

void WorkerPool::adopt(WorkerPool& other) {
  const std::scoped_lock lock(mutex_, other.mutex_);
  std::ranges::move(other.idle_, std::back_inserter(idle_));
  other.idle_.clear();
}

void WorkerPool::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  returned_.notify_all();
}

void WorkerPool::give_back(std::unique_ptr<Worker> worker) {
  if (worker && !worker->usable()) {
    fill_reserve(command_);
    worker.reset();
  }
  const std::lock_guard lock(mutex_);
  if (worker) idle_.push_back(std::move(worker));
  ++free_slots_;
  returned_.notify_one();
}

}  // namespace attncheck::inline harness
