// Asks a Python kernel which code its cases need, and has that code compiled on all cores.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "harness/kernel.hpp"
#include "harness/worker.hpp"

namespace attncheck::inline runner {

// The names of compiled pieces: specialisations of Triton kernels, or modules of FlashInfer.
using Code = std::set<std::string>;

// What a dry call showed. Its outputs are never written, so it says nothing against the kernel.
struct DryCall {
  enum class End { ran, refused, unknown };
  End end = End::unknown;
  Code code;
  int64_t configs = 1;   // the most that one of its autotuned kernels has
  std::string compiler;  // see compiler_of

  [[nodiscard]] bool ran() const { return end == End::ran; }
  [[nodiscard]] bool runs_on(const Code& compiled) const;
};

// "triton" or "flashinfer", whose code a dry call can name; "other", such as torch.compile; "jax";
// Triton's "interpreter"; or empty if the worker has seen none at work.
std::string compiler_of(const Reply& reply);
bool names_its_code(const std::string& compiler);

// It has workers of its own, because a dry call may leave a function's caches with garbage.
class Compiler {
 public:
  // The kernel must outlive it.
  Compiler(const Kernel& kernel, double timeout, int threads);

  DryCall ask(const Case& c);
  std::vector<DryCall> ask(const std::vector<Case>& cases);
  // Compiles what the cases need into the compiler's cache on disk, in their order. Errors are left
  // for real calls to meet.
  void build(const std::vector<Case>& cases);
  // A case for each way in which dry calls did not run, accidents first. Variants leave such cases
  // out, so only a real call of these can show that the kernel has a fault there.
  [[nodiscard]] std::vector<Case> stumbles(const Where& where);

 private:
  Reply call(Worker& worker, const Case& c, const std::vector<std::string>* build = nullptr);

  const Kernel& kernel_;
  double timeout_;
  int threads_;
  int workers_;
  WorkerPool pool_;
  std::mutex mutex_;                        // guards the rest
  std::map<std::string, DryCall> answers_;  // by case line
  struct Stumble {
    Case c;
    std::string kind;  // its message without the numbers
    bool is_refusal;
  };
  std::vector<Stumble> stumbles_;
  int broken_ = 0;  // workers that dry calls have cost
};

}  // namespace attncheck::inline runner
