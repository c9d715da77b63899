// The CPU as a worker's device.
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "harness/worker/device.hpp"

namespace attncheck::inline harness {
namespace {

class HostDevice final : public Device {
 public:
  explicit HostDevice(RecordLaunches record) : record_(record) {}

  [[nodiscard]] std::string name() const override { return "CPU"; }
  [[nodiscard]] bool is_host() const override { return true; }

  std::shared_ptr<std::byte> allocate(size_t bytes, bool /*exact*/) override {
    void* memory = nullptr;
    if (posix_memalign(&memory, 256, bytes) != 0) throw std::bad_alloc();
    return {static_cast<std::byte*>(memory), std::free};
  }

  void fill(std::byte* memory, uint8_t byte, size_t bytes) override {
    std::memset(memory, byte, bytes);
  }

  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    std::memcpy(to, from, bytes);
  }

  [[nodiscard]] bool can_capture() const override { return record_ != nullptr; }

  Replay capture(const std::function<void()>& launches) override {
    host::Launches recorded;
    record_(&recorded);
    launches();
    record_(nullptr);
    return [recorded]() -> std::string {
      for (const auto& launch : recorded) {
        if (const char* error = launch()) return error;
      }
      return "";
    };
  }

 private:
  RecordLaunches record_;
};

}  // namespace

std::unique_ptr<Device> open_host(RecordLaunches record) {
  return std::make_unique<HostDevice>(record);
}

bool gpu_is_installed() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (visible[0] == '\0' || visible[0] == '-')) return false;
  return std::filesystem::exists("/dev/nvidiactl");
}

}  // namespace attncheck::inline harness
