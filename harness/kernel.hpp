// A kernel under test, as the runner knows it: how to start its worker, and what it declares.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fixtures/where.hpp"
#include "reference/operator.hpp"

namespace attncheck::inline harness {

class WorkerPool;
struct Variants;

struct Kernel {
  std::string name;                   // as the user would type it
  std::vector<std::string> command;   // starts a worker
  std::vector<std::string> flags;     // what `repro` needs beside the name to get the same kernel
  std::shared_ptr<WorkerPool> spare;  // may hold the worker that declared it, still unused

  const Operator* op = nullptr;
  std::string summary;
  std::string device;                           // "cuda" or "host"
  std::string device_name;                      // "NVIDIA H100", "host executor"
  std::map<std::string, std::string> versions;  // of the libraries that it runs on
  std::string profile = "default";
  Where domain;                      // steers generation; only `limits` goes beyond it
  std::vector<std::string> options;  // the opt-in options and cache dtypes that it reads
  Where lacks;                       // holds all others at their defaults
  Where expressible;  // the part of the domain that a Python function's parameters can express
  std::string layout = "bthd";
  bool has_backward = false;
  bool has_lse = false;
  double lse_to_natural = 1;
  std::optional<double> lse_empty;
  std::vector<std::string> deterministic;
  std::vector<std::string> batch_invariant;
  std::vector<std::string> bit_equal;  // names of Equivalents that keep the batch-invariant bits

  bool guards_domain = false;    // it refuses by itself what it cannot do
  bool declares_limits = false;  // an exception inside the domain is a failure, not a refusal
  bool declares_dtypes = false;  // so none of them is a limit to be learned
  bool sees_memory = true;       // its inputs lie where the case puts them, and are no copies
  bool allocates = false;        // it makes its own outputs, and its worker copies them
  bool compiles = false;         // each new head dim or dtype is expensive
  bool captures = false;         // its worker can record a call as a graph, and replay it
  std::shared_ptr<const Variants> variants;  // the few that are drawn, where it compiles
  std::vector<std::string> given_outputs;    // those that it is handed a buffer for, all the same
  int max_workers = 1;
  std::vector<std::string> notes;  // checks that cannot be applied to it

  bool is_function = false;             // a user's Python function: hints may offer declarations
  bool may_lack_backward = false;       // it does not say, so `has_backward` is a guess
  std::vector<std::string> parameters;  // the options that such a function is told
  std::vector<std::string> declared;    // the keys that its author declared, as in "layout"
  // Conventions and roundings that it has without declaring them, as in "layout=bhtd". It is
  // checked under them, and cannot pass until they are declared.
  std::vector<std::string> learned;
  std::vector<Case> suspects;  // on which it had a fault while it was probed
  std::string doubt;           // why the limits that probing found cannot be believed

  [[nodiscard]] bool takes(const Case& c) const { return holds(domain, c) && holds(lacks, c); }
  // As in "cuda (NVIDIA H100)".
  [[nodiscard]] std::string place() const { return device + " (" + device_name + ")"; }
};

struct KernelRequest {
  std::string name;        // bundled, path.so, path.so:name, or one of python.hpp
  std::string executable;  // of attncheck itself
  std::string device = "auto";
  std::string profile;       // replaces the declared one
  bool learn = false;        // what it leaves undeclared: see Kernel::learned
  int threads = 1;           // for probing and learning
  bool keep_worker = false;  // as Kernel::spare

  // For a Python function.
  std::string op;                         // where it declares none
  std::vector<std::string> declarations;  // as in "layout=bhtd"; they replace its own
  bool probe = true;
  double timeout = 20;  // seconds for each call while probing
};

// Asks a worker for the declarations: a plugin may hold several kernels. A Python function always
// keeps that worker as its spare. Throws UsageError and EnvironmentError.
std::vector<Kernel> declared_kernels(const KernelRequest& request);

std::vector<std::string> bundled_kernel_names();

// The case, or the same problem in other words that the kernel takes.
Case as_taken(const Kernel& kernel, const Case& c);

// What a case's kernel chooses by itself, or null. The option that it needs is its rate.
const Operand* observed_operand(const Case& c);

// The usual orders of axes, but the kernel's own.
std::vector<std::string> other_layouts(const Kernel& kernel);

}  // namespace attncheck::inline harness
