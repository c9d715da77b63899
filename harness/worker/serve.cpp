// Runs the runner's calls on a kernel of the C interface.
#include "harness/worker/serve.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "fixtures/dtype.hpp"
#include "fixtures/errors.hpp"
#include "harness/channel.hpp"
#include "harness/worker/compiler_watch.hpp"
#include "harness/worker/kernel_call.hpp"
#include "harness/worker/load.hpp"
#include "harness/worker/stopwatch.hpp"

namespace attncheck::inline harness {
namespace {

using nlohmann::json;

constexpr size_t kWorkspaceGuard = 1 << 16;
constexpr size_t kLargestWorkspace = size_t{1} << 48;  // more can only be a size that went negative

json answer(const char* status, const std::string& message) {
  return {{"status", status}, {"message", message}};
}

json own_fault(const std::exception& error) { return answer("internal", error.what()); }

std::string text_of(const char* text) { return text ? text : ""; }

DLDataType dlpack_type(DType dtype) {
  const int code = dtype == DType::bf16      ? int{kDLBfloat}
                   : is_real(dtype)          ? int{kDLFloat}
                   : dtype == DType::fp8     ? ATTNCHECK_DL_FLOAT8_E4M3FN
                   : dtype == DType::boolean ? ATTNCHECK_DL_BOOL
                   : dtype == DType::int32   ? int{kDLInt}
                                             : int{kDLUInt};
  return {.code = uint8_t(code), .bits = uint8_t(8 * info(dtype).bytes), .lanes = 1};
}

json declaration(const LoadedKernel& loaded) {
  if (!loaded.kernel) return {{"status", "ok"}, {"choices", loaded.choices}};
  const attncheck_kernel& kernel = *loaded.kernel;
  const bool on_host = std::string_view(kernel.device) == "host";
  const bool adapter = !loaded.adapter_device.empty();
  const std::string device = on_host && loaded.bundled ? "host executor" : loaded.device->name();
  return {{"status", "ok"},
          {"op", kernel.op},
          {"summary", text_of(kernel.summary)},
          {"device", kernel.device},
          {"device_name", adapter ? loaded.adapter_device : device},
          {"versions", adapter ? loaded.versions : loaded.device->versions()},
          {"allocates", adapter},
          {"profile", text_of(kernel.profile)},
          {"domain", text_of(kernel.domain)},
          {"options", text_of(kernel.options)},
          {"layout", text_of(kernel.layout)},
          {"conventions", text_of(kernel.conventions)},
          {"deterministic", text_of(kernel.deterministic)},
          {"batch_invariant", text_of(kernel.batch_invariant)},
          {"bit_equal", text_of(kernel.bit_equal)},
          {"has_backward", kernel.backward != nullptr},
          {"captures", loaded.device->can_capture()},
          {"guards_domain", kernel.supports != nullptr},
          // On a GPU, one worker copies while another computes; more only take turns.
          {"max_workers", on_host ? 1024 : 3}};
}

// The memory of calls with storage=same, and the graph that was last captured on it.
struct SameStorage {
  std::shared_ptr<std::byte> memory;
  size_t bytes = 0;
  Replay replay;
  std::shared_ptr<std::byte> workspace;  // the graph's
  size_t workspace_bytes = 0;
};

// One request as an attncheck_call, with the memory that it points to.
class Invocation {
 public:
  Invocation(const json& request, std::byte* shared, Device& device, SameStorage& same)
      : request_(request),
        device_(device),
        same_(same),
        shared_(shared),
        fill_(request.at("fill")),
        sanitized_(request.at("sanitized")),
        replays_(request.at("graph") == "replay"),
        extents_(request.at("extents")) {
    geometry_.reserve(2 * request.at("tensors").size());
    for (const json& tensor : request.at("tensors")) {
      tensors_.push_back(
          {.name = c_string(tensor.at("name")),
           .tensor = {.device = {.device_type = device.is_host() ? kDLCPU : kDLCUDA},
                      .ndim = int(tensor.at("shape").size()),
                      .dtype = dlpack_type(parse_any_dtype(c_string(tensor.at("dtype")))),
                      .shape = geometry_.emplace_back(tensor.at("shape").get<Sizes>()).data(),
                      .strides = geometry_.emplace_back(tensor.at("strides").get<Sizes>()).data()},
           .dtype = c_string(tensor.at("dtype"))});
    }
    for (const auto& [name, value] : request.at("options").get_ref<const json::object_t&>()) {
      options_.push_back(
          {.name = name.c_str(), .text = c_string(value.at("text")), .number = value.at("number")});
    }
    call_ = {.tensors = tensors_.data(),
             .tensor_count = tensors_.size(),
             .options = options_.data(),
             .option_count = options_.size(),
             .stream = device.stream(),
             .schedule = request.at("schedule")};
    // Until the tensors are on the device, these show `supports` their alignment.
    point_into(shared_);
  }

  json run(const attncheck_kernel& kernel) {
    if (const char* reason = kernel.supports ? call_kernel(kernel.supports, call_) : nullptr) {
      return answer("unsupported", reason);
    }
    sanitized_ ? upload_exactly() : upload();
    const size_t wanted = kernel.workspace_bytes ? call_kernel(kernel.workspace_bytes, call_) : 0;
    if (wanted > kLargestWorkspace) {
      return answer("error", fmt::format("it asked for {} bytes of workspace", int64_t(wanted)));
    }
    if (double(wanted) > request_.value("workspace_limit", HUGE_VAL)) {
      return answer("out_of_memory",
                    fmt::format("its workspace of {} bytes passes the limit", wanted));
    }
    make_workspace(replays_ ? same_.workspace_bytes : wanted);
    device_.synchronise();
    const auto backward = request_.at("backward") ? kernel.backward : nullptr;
    json reply{{"status", "ok"}};
    if (request_.contains("timing")) {
      reply["timing"] = time(kernel.forward, backward);
    } else if (request_.at("graph") == "capture") {
      capture(kernel.forward, backward);
    } else if (replays_) {
      if (const std::string error = same_.replay(); !error.empty()) throw LaunchError(error);
      await_launches(device_);
    } else {
      run_once(kernel.forward);
      if (backward) run_once(backward);
    }
    if (sanitized_) return reply;
    for (const auto& [begin, end] : extents_) {
      if (mirror_) device_.copy(shared_ + begin, mirror_.get() + begin, end - begin);
    }
    if (!workspace_guards_hold()) {
      reply["stray_write"] = fmt::format(
          "a write outside the {} bytes of workspace that it asked for", call_.workspace_bytes);
    }
    return reply;
  }

 private:
  using Sizes = std::vector<int64_t>;

  void run_once(Pass pass) {
    if (request_.at("contend")) device_.contend(call_.schedule);
    launch(pass, call_, device_);
    await_launches(device_);
  }

  // Not through `launch`: waiting for the device would spoil the capture, and hide the error.
  void capture(Pass forward, Pass backward) {
    same_.replay = device_.capture([&] {
      for (const Pass pass : {forward, backward}) {
        if (const char* error = pass ? call_kernel(pass, call_) : nullptr) throw LaunchError(error);
      }
    });
    same_.workspace = workspace_;
    same_.workspace_bytes = call_.workspace_bytes;
  }

  json time(Pass forward, Pass backward) {
    const json& asked = request_.at("timing");
    TimedCall timed{.call = call_,
                    .forward = forward,
                    .backward = backward,
                    .fill = fill_,
                    .seconds = asked.at("seconds"),
                    .cpu_time = asked.at("cpu_time"),
                    .copy = asked.at("copy")};
    std::byte* arena = mirror_ ? mirror_.get() : shared_;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (request_.at("tensors").at(i).at("input")) continue;
      for (const auto& [begin, end] : extents_) {
        const int64_t first = std::max(begin, field(i, "start") + bytes(i, "offset"));
        const int64_t last = std::min(end, field(i, "start") + bytes(i, "span"));
        if (first < last) timed.outputs.emplace_back(arena + first, last - first);
      }
    }
    return time_call(timed, device_);
  }

  static const char* c_string(const json& text) {
    return text.get_ref<const std::string&>().c_str();
  }

  [[nodiscard]] int64_t field(size_t tensor, const char* key) const {
    return request_.at("tensors").at(tensor).at(key);
  }

  [[nodiscard]] int64_t bytes(size_t tensor, const char* key) const {
    return field(tensor, key) * (tensors_[tensor].tensor.dtype.bits / 8);
  }

  void point_into(std::byte* arena) {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      tensors_[i].tensor.data = arena + field(i, "start") + bytes(i, "offset");
    }
  }

  void upload() {
    const size_t size = request_.at("bytes");
    const size_t same_bytes = request_.at("same_storage");
    const bool is_same = same_bytes > 0;
    if (device_.is_host() && !is_same) return;
    if (is_same && same_.bytes < size) same_ = {device_.allocate(same_bytes, true), same_bytes};
    mirror_ = is_same ? same_.memory : device_.allocate(size, false);
    if (extents_.size() > 1 && !device_.is_host()) device_.fill(mirror_.get(), fill_, size);
    for (const auto& [begin, end] : extents_) {
      device_.copy(mirror_.get() + begin, shared_ + begin, end - begin);
    }
    point_into(mirror_.get());
  }

  void upload_exactly() {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      std::byte* own = exact_.emplace_back(device_.allocate(bytes(i, "span"), true)).get();
      if (request_.at("tensors").at(i).at("input")) {
        device_.copy(own, shared_ + field(i, "start"), bytes(i, "span"));
      }
      tensors_[i].tensor.data = own + bytes(i, "offset");
    }
  }

  void make_workspace(size_t bytes) {
    const size_t guard = sanitized_ ? 0 : kWorkspaceGuard;
    workspace_ = replays_ ? same_.workspace : device_.allocate(bytes + 2 * guard, sanitized_);
    if (!sanitized_) device_.fill(workspace_.get(), fill_, bytes + 2 * guard);
    call_.workspace = workspace_.get() + guard;
    call_.workspace_bytes = bytes;
  }

  bool workspace_guards_hold() {
    std::array<std::byte, kWorkspaceGuard> guard;
    return std::ranges::all_of(std::array{size_t{0}, kWorkspaceGuard + call_.workspace_bytes},
                               [&](size_t start) {
                                 device_.copy(guard.data(), workspace_.get() + start, guard.size());
                                 // Bytes that each equal the next are all alike.
                                 return guard[0] == std::byte{fill_} &&
                                        std::memcmp(&guard[0], &guard[1], guard.size() - 1) == 0;
                               });
  }

  const json& request_;
  Device& device_;
  SameStorage& same_;
  std::byte* shared_;
  uint8_t fill_;
  bool sanitized_;
  bool replays_;
  std::vector<std::array<int64_t, 2>> extents_;
  std::vector<Sizes> geometry_;
  std::vector<attncheck_tensor> tensors_;
  std::vector<attncheck_option> options_;
  attncheck_call call_{};
  std::shared_ptr<std::byte> mirror_;
  std::shared_ptr<std::byte> workspace_;
  std::vector<std::shared_ptr<std::byte>> exact_;
};

// Files that the runner keeps, by inode.
using Mappings = std::map<ino_t, Mapping>;

json run_call(const Message& message, const LoadedKernel& loaded, Mappings& kept,
              SameStorage& same) {
  try {
    const json request = json::parse(message.text);
    // A kernel on the host must not be able to reach the tensors of other calls.
    const int64_t kept_bytes = loaded.device->is_host() ? 0 : request.at("kept").get<int64_t>();
    struct stat file{};
    fstat(message.attachment.get(), &file);
    Mappings own;
    const auto mapped =
        kept_bytes > 0 ? kept.try_emplace(file.st_ino, message.attachment, kept_bytes)
                       : own.try_emplace(0, message.attachment, request.at("bytes").get<int64_t>());
    const std::string graph = request.at("graph");
    loaded.device->choose_stream(request.contains("timing") || !graph.empty());
    return Invocation(request, mapped.first->second.data(), *loaded.device, same)
        .run(*loaded.kernel);
  } catch (const std::bad_alloc&) {
    return answer("out_of_memory", "the device has too little memory for this case");
  } catch (const LaunchError& error) {
    return answer("error", error.what());
  } catch (const DeviceFault& fault) {
    return answer("fault", fault.what());
  } catch (const KernelThrew& error) {
    // An adapter is attncheck's own code, and returns its library's errors as text.
    if (!loaded.adapter_device.empty()) return own_fault(error);
    return answer("fault", fmt::format("it threw a C++ exception: {}", error.what()));
  } catch (const EnvironmentError& error) {
    return answer("environment", error.what());
  } catch (const std::exception& error) {
    return own_fault(error);
  }
}

}  // namespace

int serve(const std::string& kernel, const std::string& device) {
  Channel channel(Fd(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3), "fcntl"));
  dup2(Fd(open("/dev/null", O_RDONLY), "open").get(), STDIN_FILENO);
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  const rlimit no_core_files{};
  setrlimit(RLIMIT_CORE, &no_core_files);
  // A kernel that hangs must not outlive a runner that was killed.
  std::thread([socket = channel.socket()] {
    pollfd closed{.fd = socket, .events = 0};
    TEMP_FAILURE_RETRY(poll(&closed, 1, -1));
    if (closed.revents & POLLHUP) _exit(0);
  }).detach();

  std::mutex sending;
  const auto send = [&](const json& reply) {
    const std::lock_guard lock(sending);
    channel.send(reply.dump(-1, ' ', false, json::error_handler_t::replace));
  };
  CompilerWatch compilers([&] { send({{"status", "busy"}}); });
  try {
    const LoadedKernel loaded = load_kernel(kernel, device);
    send(declaration(loaded));
    Mappings kept;
    SameStorage same;
    for (Message message = channel.receive(); message.status == Message::Status::received;
         message = channel.receive()) {
      compilers.begin_call();
      send(run_call(message, loaded, kept, same));
    }
  } catch (const UsageError& error) {
    send(answer("usage", error.what()));
  } catch (const EnvironmentError& error) {
    send(answer("environment", error.what()));
  }
  return 0;
}

}  // namespace attncheck::inline harness
