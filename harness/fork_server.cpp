// Keeps a fork server for each Python function in use, and orders workers from it.
#include "harness/fork_server.hpp"

#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>

#include "fixtures/errors.hpp"
#include "harness/process.hpp"
#include "harness/python.hpp"

namespace attncheck::inline harness {
namespace {

using nlohmann::json;
using Words = std::vector<std::string>;

constexpr const char* kServe = "--fork-server";  // in place of a worker's declarations
constexpr size_t kMostServers = 8;               // each holds a framework's memory
constexpr double kImportSeconds = 1800;          // an import may compile an extension
constexpr double kForkSeconds = 60;

class ForkServer {
 public:
  explicit ForkServer(Words command) : command_(std::move(command)) {}

  std::optional<pid_t> fork(const Words& declarations, const Fd& channel, const Fd& output,
                            const Fd& lifeline) {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(started_, true)) start();
    ask(json::object(), channel);
    ask(json::object(), output);
    const json reply = ask({{"declarations", declarations}}, lifeline);
    if (!reply.contains("pid")) return std::nullopt;
    return reply["pid"].get<pid_t>();
  }

 private:
  void start() {
    // The server orphans each worker, which this makes a child of ours.
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) return;
    process_.emplace(command_);
    const Message message = process_->channel().receive(kImportSeconds);
    const json reply = json::parse(message.text, nullptr, false);
    if (reply.is_object() && reply.value("status", "") == "ready") {
      spdlog::debug("workers are forked after importing {}", reply.value("message", ""));
      return;
    }
    spdlog::debug("workers cannot be forked, so each is a new process");
    process_.reset();
    if (message.status == Message::Status::timed_out) {
      throw EnvironmentError("the kernel did not load: its import does not end");
    }
  }

  // No object, once the server has failed.
  json ask(const json& order, const Fd& file) {
    if (!process_) return {};
    Channel& channel = process_->channel();
    channel.send(order.dump(-1, ' ', false, json::error_handler_t::replace), file.get());
    json reply = json::parse(channel.receive(kForkSeconds).text, nullptr, false);
    if (!reply.is_object()) process_.reset();
    return reply;
  }

  Words command_;
  std::mutex mutex_;
  bool started_ = false;
  std::optional<Process> process_;
};

std::shared_ptr<ForkServer> server_for(const Words& command) {
  static std::mutex mutex;
  static std::list<std::pair<Words, std::shared_ptr<ForkServer>>> servers;  // the latest used first
  // A worker inherits the environment as it is when the worker starts.
  Words key = command;
  for (char** variable = environ; *variable != nullptr; ++variable) key.emplace_back(*variable);
  const std::lock_guard lock(mutex);
  const auto found = std::ranges::find_if(servers, [&](const auto& x) { return x.first == key; });
  if (found == servers.end()) {
    servers.emplace_front(std::move(key), std::make_shared<ForkServer>(command));
    if (servers.size() > kMostServers) servers.pop_back();
  } else {
    servers.splice(servers.begin(), servers, found);
  }
  return servers.front().second;
}

}  // namespace

std::optional<pid_t> fork_worker(const Words& command, const Fd& channel, const Fd& output,
                                 const Fd& lifeline) {
  const auto declarations = python_declarations(command);
  // With in_process, a worker only hands its channel to the caller.
  if (!declarations || command.back() == kServe || std::getenv("ATTNCHECK_RELAY") != nullptr) {
    return std::nullopt;
  }
  Words serve(command.begin(), command.end() - std::ssize(*declarations));
  serve.emplace_back(kServe);
  return server_for(serve)->fork(*declarations, channel, output, lifeline);
}

}  // namespace attncheck::inline harness
