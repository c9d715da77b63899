// Shares cases out among threads, and workers among kernels.
#include "runner/schedule/side_by_side.hpp"

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <shared_mutex>

#include "fixtures/parallel.hpp"
#include "properties/cache.hpp"
#include "runner/schedule/interrupt.hpp"

namespace attncheck::inline runner {
namespace {

constexpr int kMostWaiting = 8;  // threads beyond the cores

// A case gets a thread for each so many bytes, or so much Operator::work. Otherwise the few largest
// would still run long after all others had ended.
constexpr double kBytesPerThread = 64 << 20;
constexpr double kWorkPerThread = 5e7;

// Workers are dear to start, so they are shared out anew only for a kernel that is due so many
// times what it has. The first look comes after so long, and each change doubles the interval.
constexpr double kWorthwhileGain = 1.3;
constexpr double kReviewSeconds = 1;

// A Python function may loop over tokens, and take minutes for a long case. Its drawn cases are
// shortened until a call should take this share of --timeout.
constexpr double kShareOfTimeout = 1.0 / 8;

// While a failure is shrunk, threads check so many later cases. Those that the fault's trigger then
// rules out are drawn again, so results do not depend on how far the threads had come.
constexpr int64_t kMostAhead = 512;

// Whether its tensors, with their gaps, take so much of a GPU that a few such cases could fill it.
bool spans_far(const Case& c) {
  double bytes = 0;
  for (const Operand* operand : c.operands()) {
    const Placement p = place(c, *operand);
    bytes += double(p.span()) * info(p.dtype).bytes;
  }
  return bytes >= 0x1p30;
}

// One case of one kernel.
struct Job {
  Run* run;
  int64_t index;
  std::shared_ptr<WorkerPool> pool;
  std::shared_ptr<const KnownFaults> steering;
  std::optional<GivenCase> given;
  std::optional<Result> result;
  std::exception_ptr error;
  std::shared_ptr<History> history;
  double seconds = 0;
};

bool has_lost_its_worker(const Job& job) {
  return job.result && !job.result->findings.empty() &&
         job.result->findings[0].symptom <= Symptom::hang;
}

// Takes kernels through their cases in steps. A step is one turn of each, and falls to one thread,
// which holds a case's inputs and reference just until the last kernel has used them.
class SideBySide {
 public:
  explicit SideBySide(const std::vector<Run*>& runs)
      : runs_(runs), threads_(runs[0]->plan.execution.threads) {}

  void run() {
    for (Run* run : runs_) {
      run->resize(workers_due(*run));
      if (run->kernel.spare) run->pool->adopt(*run->kernel.spare);
      run->observer.on_start();
    }
    // A thread that waits for the GPU leaves its core to another.
    lanes_ = on_host_ ? threads_ : threads_ + std::min(threads_ / 2, kMostWaiting);
    parallel_for(lanes_, lanes_, [&](int64_t) {
      try {
        while (step()) {
        }
      } catch (...) {
        const std::lock_guard lock(mutex_);
        for (Run* run : runs_) run->stop();
        abandoned_ = true;
        changed_.notify_all();
        throw;
      }
    });
    for (Run* run : runs_) run->seconds = seconds(*run);
    parallel_for(std::ssize(runs_), lanes_, [&](int64_t i) { runs_[i]->pool.reset(); });
  }

 private:
  // Its part of the time since the start.
  [[nodiscard]] double seconds(const Run& run) const {
    return seconds_since(start_) * (busy_ > 0 ? run.busy / busy_ : 1.0 / double(runs_.size()));
  }

  // Its part of what it would get alone, and at least one. On the host the parts follow the time
  // that each takes. On a GPU more workers would not speed up a slow kernel, so they are equal.
  [[nodiscard]] int workers_due(const Run& run) const {
    const auto weight = [&](const Run& x) {
      return !x.has_next() ? 0 : on_host_ && busy_ > 0 ? x.busy : 1;
    };
    double total = 0;
    for (const Run* each : runs_) total += weight(*each);
    const double part = total > 0 ? weight(run) / total : 1;
    return std::max(1, int(std::lround(part * std::min(run.kernel.max_workers, threads_))));
  }

  // Returns the pools that are no longer wanted.
  std::vector<std::shared_ptr<WorkerPool>> review_workers() {
    if (seconds_since(reviewed_) < review_seconds_) return {};
    reviewed_ = Clock::now();
    const auto starved = [&](const Run* run) {
      return run->has_next() && workers_due(*run) >= kWorthwhileGain * run->workers;
    };
    if (std::ranges::none_of(runs_, starved)) return {};
    review_seconds_ *= 2;
    std::vector<std::shared_ptr<WorkerPool>> retired;
    for (Run* run : runs_) {
      const int due = workers_due(*run);
      if (due != run->workers) retired.push_back(run->resize(due));
    }
    return retired;
  }

  std::vector<Job> take_jobs() {
    std::optional<Turn> first;
    for (Run* run : runs_) {
      run->late |= run->plan.seconds > 0 && seconds(*run) >= run->plan.seconds;
      if (!run->has_next()) continue;
      const Turn turn = run->order.turn(run->next);
      first = std::min(first.value_or(turn), turn);
    }
    std::vector<Job> jobs;
    for (Run* run : runs_) {
      if (!run->has_next() || run->order.turn(run->next) != first) continue;
      jobs.push_back({.run = run, .index = run->next});
      run->next += run->plan.shards;
    }
    return jobs;
  }

  // A case that spans far and finds no room is tried again, while no other such case runs.
  std::unique_ptr<Trial> check_job(Job& job, const GivenCase& given, const Execution& execution) {
    const Kernel& kernel = job.run->kernel;
    const Case& drawn = given.c;
    const Shortened shortened = kernel.is_function && job.index >= job.run->order.first_drawn()
                                    ? largest_in_time(kernel, *job.pool, drawn, execution,
                                                      kShareOfTimeout * execution.timeout)
                                    : Shortened{drawn};
    const Case& c = shortened.c;
    const auto attempt = [&] {
      auto trial = std::make_unique<Trial>(kernel, *job.pool, c, execution);
      trial->result.shortened = shortened.too_slow;
      trial->result.index = job.index;
      job.result = check(*given.property, *trial);
      job.history = trial->history;
      return trial;
    };
    if (on_host_ || !spans_far(c)) return attempt();
    {
      const std::shared_lock beside_others(far_cases_);
      auto trial = attempt();
      if (trial->result.outcome != Outcome::out_of_memory) return trial;
    }
    const std::lock_guard alone(far_cases_);
    return attempt();
  }

  // Of jobs that have one case.
  void check_jobs(const Case& c, const std::vector<Job*>& jobs) {
    const double bytes = memory_needed(c);
    if (bytes > memory_) return;
    std::unique_lock one_at_a_time(large_case_, std::defer_lock);
    if (bytes * lanes_ > memory_) one_at_a_time.lock();
    const double wanted =
        std::max(bytes / kBytesPerThread, operator_of(c).work(c) / kWorkPerThread);
    std::unique_ptr<Trial> holder;  // of what the next kernel can share
    for (Job* job : jobs) {
      Run& run = *job->run;
      if (run.stopped || !job->given) continue;
      const auto start = Clock::now();
      Execution execution = run.plan.execution;
      execution.threads = int(std::min<double>(1 + wanted, threads_));
      execution.where = run.order.where;
      if (run.kernel.is_function) execution.times = run.times;
      // A drawn case does not come back, so there is no use in keeping it.
      if (!execution.cache || job->index >= std::ssize(run.plan.given)) execution.cache = cache_;
      try {
        auto trial = check_job(*job, *job->given, execution);
        if (!holder || !trial->result.tensors.empty()) holder = std::move(trial);
      } catch (const WorkerPool::Closed&) {
        continue;
      } catch (...) {
        job->error = std::current_exception();
      }
      job->seconds = seconds_since(start);
    }
  }

  static bool is_stale(const Job& job) {
    return !job.run->stopped && job.steering != job.run->steering;
  }

  // The next step's position and jobs: first those that were drawn before a fault was known.
  std::optional<std::pair<int64_t, std::vector<Job>>> take(std::unique_lock<std::mutex>& lock) {
    for (; !abandoned_; changed_.wait(lock)) {
      if (interrupted()) std::ranges::for_each(runs_, &Run::stop);
      if (!stale_.empty()) {
        auto node = stale_.extract(stale_.begin());
        return std::pair(node.key(), std::move(node.mapped()));
      }
      if (delivering_ && taken_ - delivered_ > kMostAhead) continue;
      if (delivered_ <= last_crash_) continue;
      if (std::vector<Job> jobs = take_jobs(); !jobs.empty())
        return std::pair(taken_++, std::move(jobs));
      if (delivered_ == taken_) break;
    }
    return std::nullopt;
  }

  // A job that already has the result of the case that it draws keeps it.
  void draw_and_check(std::vector<Job>& jobs) {
    std::map<decltype(Case::keys), std::pair<Case, std::vector<Job*>>> by_case;
    for (Job& job : jobs) {
      if (!job.pool) continue;
      auto given = job.steering->case_at(job.run->order, job.index);
      if (given == job.given) continue;
      job.given = std::move(given);
      job.result.reset();
      job.error = nullptr;
      if (!job.given) continue;
      auto& [c, same] = by_case[job.given->c.keys];
      c = job.given->c;
      same.push_back(&job);
    }
    for (const auto& [keys, same] : by_case) check_jobs(same.first, same.second);
    for (Job& job : jobs) job.pool.reset();
  }

  void deliver(Job& job, std::unique_lock<std::mutex>& lock) {
    Run& run = *job.run;
    if (interrupted()) run.stop();
    if (run.stopped) return;
    if (!job.error && job.result && run.deliver(*job.result, seconds(run))) {
      lock.unlock();
      try {
        run.diagnose(*job.result, job.history.get());
      } catch (...) {
        job.error = std::current_exception();
      }
      lock.lock();
      run.go_on(*job.result);
      for (auto each = waiting_.begin(); each != waiting_.end();) {
        const auto entry = each++;
        if (std::ranges::any_of(entry->second, is_stale)) stale_.insert(waiting_.extract(entry));
      }
      changed_.notify_all();
    }
    if (job.error) {
      run.error = job.error;
      run.stop();
    }
  }

  bool step() {
    std::unique_lock lock(mutex_);
    auto retired = review_workers();
    auto taken = take(lock);
    if (!taken) return false;
    auto& [position, jobs] = *taken;
    for (Job& job : jobs) {
      if (!is_stale(job)) continue;
      job.steering = job.run->steering;
      job.pool = job.run->pool;
    }
    lock.unlock();
    retired.clear();  // waits for processes to end
    draw_and_check(jobs);

    lock.lock();
    for (Job& job : jobs) {
      job.run->busy += job.seconds;
      busy_ += std::exchange(job.seconds, 0);
      if (has_lost_its_worker(job)) last_crash_ = std::max(last_crash_, position);
    }
    (std::ranges::any_of(jobs, is_stale) ? stale_ : waiting_).emplace(position, std::move(jobs));
    // One thread at a time delivers, since it gives up the lock to diagnose a failure.
    if (!std::exchange(delivering_, true)) {
      for (; waiting_.contains(delivered_); ++delivered_) {
        auto node = waiting_.extract(delivered_);
        for (Job& job : node.mapped()) deliver(job, lock);
        if (delivered_ == last_crash_) changed_.notify_all();
      }
      delivering_ = false;
    }
    changed_.notify_all();
    return true;
  }

  const std::vector<Run*>& runs_;
  const int threads_;
  const bool on_host_ = runs_[0]->kernel.device == "host";
  int lanes_ = 1;
  const double memory_ = memory_available();
  const Clock::time_point start_ = Clock::now();
  const std::shared_ptr<Cache> cache_ = std::make_shared<Cache>();
  std::mutex large_case_;
  std::shared_mutex far_cases_;

  std::mutex mutex_;  // guards the rest, and the runs
  int64_t taken_ = 0;
  int64_t delivered_ = 0;
  // No new step is taken until this one is delivered, and later cases can be steered round its
  // fault. A crash on a GPU stalls every worker, and many at once can take the GPU down.
  int64_t last_crash_ = -1;
  std::map<int64_t, std::vector<Job>> waiting_;  // for their turn to be delivered
  std::map<int64_t, std::vector<Job>> stale_;    // to be drawn again
  bool delivering_ = false;
  bool abandoned_ = false;  // a thread has thrown, so some step will never end
  std::condition_variable changed_;
  double busy_ = 0;
  Clock::time_point reviewed_ = start_;
  double review_seconds_ = kReviewSeconds;
};

}  // namespace

void run_side_by_side(const std::vector<Run*>& runs) { SideBySide(runs).run(); }

}  // namespace attncheck::inline runner
