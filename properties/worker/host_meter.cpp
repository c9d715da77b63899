// The host's clock, and its resident memory.
#include <malloc.h>

#include <algorithm>
#include <cstring>
#include <ctime>
#include <deque>
#include <fstream>
#include <string>

#include "properties/worker/meter.hpp"

namespace attncheck {
namespace {

double read(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return double(time.tv_sec) + 1e-9 * double(time.tv_nsec);
}

double most_resident_bytes() {
  std::ifstream status("/proc/self/status");
  double kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kibibytes;
  }
  return kibibytes * 1024;
}

class HostMeter final : public Meter {
 public:
  explicit HostMeter(bool cpu_time) : cpu_time_(cpu_time) {}

  void mark() override {
    marks_.push_back(
        {.wall = read(CLOCK_MONOTONIC), .cpu = cpu_time_ ? read(CLOCK_PROCESS_CPUTIME_ID) : 0});
  }

  std::vector<double> take_marks() override {
    std::vector<double> seconds{0};
    for (size_t i = 1; i < marks_.size(); ++i) {
      const double wall = marks_[i].wall - marks_[i - 1].wall;
      const double cpu = marks_[i].cpu - marks_[i - 1].cpu;
      seconds.push_back(seconds.back() + (cpu > 0 ? std::min(wall, cpu) : wall));
    }
    marks_.clear();
    return seconds;
  }

  double allocated_by(const std::function<void()>& work) override {
    malloc_trim(0);  // or what malloc keeps would serve it unseen
    const bool lowered = bool(std::ofstream("/proc/self/clear_refs") << '5' << std::flush);
    const double before = most_resident_bytes();
    work();
    return lowered ? std::max(most_resident_bytes() - before, 0.0) : 0;
  }

  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    std::memcpy(to, from, bytes);
  }

 private:
  struct Mark {
    double wall;
    double cpu;
  };

  bool cpu_time_;
  std::deque<Mark> marks_;
};

}  // namespace

std::unique_ptr<Meter> host_meter(bool cpu_time) { return std::make_unique<HostMeter>(cpu_time); }

}  // namespace attncheck
