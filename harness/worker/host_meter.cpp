// The host's clock, and its resident memory.
#include <dlfcn.h>
#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <ctime>
#include <deque>
#include <fstream>
#include <string>

#include "harness/worker/meter.hpp"

namespace attncheck::inline harness {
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

struct Waits {
  int64_t sleeps = 0;  // the times that this thread gave up its core
  double queued = 0;   // the seconds for which it was ready, and had none
};

Waits waits_so_far() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  double running = 0;
  double queued = 0;
  std::ifstream("/proc/thread-self/schedstat") >> running >> queued;
  return {.sleeps = usage.ru_nvcsw, .queued = 1e-9 * queued};
}

class HostMeter final : public Meter {
 public:
  explicit HostMeter(bool cpu_time) : cpu_time_(cpu_time) {
    if (!cpu_time) return;
    // Or the heap's chance layout decides whether each call faults its pages in anew.
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
  }

  void mark() override {
    // The waits are read outside a pair of marks, since that takes microseconds.
    const bool opens = marks_.size() % 2 == 0;
    Mark& mark = marks_.emplace_back();
    if (cpu_time_ && opens) mark.waits = waits_so_far();
    mark.wall = read(CLOCK_MONOTONIC);
    if (cpu_time_) mark.cpu = read(CLOCK_PROCESS_CPUTIME_ID);
    if (cpu_time_ && !opens) mark.waits = waits_so_far();
  }

  std::vector<double> take_spans() override {
    std::vector<double> seconds;
    for (size_t i = 1; i < marks_.size(); i += 2) seconds.push_back(span(marks_[i - 1], marks_[i]));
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

  double in_use() override {
    if (void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
      dlclose(driver);
      return 0;
    }
    const auto heap = mallinfo2();
    return double(heap.uordblks + heap.hblkhd);
  }

  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    std::memcpy(to, from, bytes);
  }

 private:
  struct Mark {
    double wall = 0;
    double cpu = 0;
    Waits waits;
  };

  // A call that sleeps takes longer than its CPU time.
  static double span(const Mark& start, const Mark& end) {
    const double wall = end.wall - start.wall;
    const double busy = end.cpu > start.cpu ? std::min(wall, end.cpu - start.cpu) : wall;
    if (end.waits.sleeps == start.waits.sleeps) return busy;
    return std::max(busy, wall - (end.waits.queued - start.waits.queued));
  }

  bool cpu_time_;
  std::deque<Mark> marks_;
};

}  // namespace

std::unique_ptr<Meter> host_meter(bool cpu_time) { return std::make_unique<HostMeter>(cpu_time); }

}  // namespace attncheck::inline harness
