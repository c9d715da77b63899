// Spends a budget of compilations: first on variants that all properties share, then in turn on
// each property and scenario that needs its own.
#include "runner/variants/choose.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "fixtures/parallel.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"
#include "properties/generate/scenarios.hpp"
#include "runner/diagnose/probe.hpp"
#include "runner/diagnose/probe_cases.hpp"
#include "runner/schedule/case_order.hpp"
#include "runner/variants/costs.hpp"
#include "runner/variants/modules.hpp"
#include "runner/variants/pairs.hpp"
#include "runner/variants/try_out.hpp"
#include "runner/variants/unsafe_cases.hpp"

namespace attncheck::inline runner {
namespace {

// The unit is one specialisation of a Triton kernel, which takes a core about two seconds. A
// default run may compile this many, half a minute's work for 16 cores. Other runs get more or
// less with the square root of their length.
constexpr double kDefaultBudget = 224;
constexpr double kDefaultCases = 2400;
constexpr double kDefaultSeconds = 60;
constexpr double kSharedPart = 0.6;
constexpr int64_t kDiagnosisBudget = 24;  // for shrinking a failure, and again for its trigger
// One of FlashInfer's modules keeps four cores busy for a minute or more.
constexpr int64_t kModuleCost = 64;
constexpr int64_t kAssumedCost = 6;  // of a variant whose compiler cannot be asked

// Of a default run. More would each get too few cases, and each takes some dozen dry calls.
constexpr double kMostShared = 24;
constexpr int64_t kCandidatesForEach = 8;
constexpr int64_t kMostOwnCases = 32;       // of a property
constexpr int64_t kMostScenarioCases = 10;  // some have that many kinds
// A tile for a larger one takes minutes to compile, and then seldom fits into shared memory.
constexpr int64_t kLargestHeadDim = 256;

constexpr const char* kNeighbours = "history and invariance";

// Cases that wait for their part of the budget.
struct Queue {
  std::string name;
  std::vector<Case> cases;
  bool may_be_free = false;  // if none of them needs new code, then no case like them does
  std::vector<Case> admitted;
};

class Chooser {
 public:
  Chooser(Kernel& kernel, const Plan& plan)
      : kernel_(kernel),
        signature_(kernel.op->signature),
        plan_(plan),
        where_(parse_where(signature_, plan.where)),
        compiler_(kernel, plan.execution.timeout, plan.execution.threads),
        scale_(std::sqrt(plan.cases > 0     ? double(plan.cases) / kDefaultCases
                         : plan.seconds > 0 ? plan.seconds / kDefaultSeconds
                                            : 1)) {}

  void run() {
    const auto first = first_case();
    if (!first) return;
    const DryCall call = compiler_.ask(*first);
    rule_out_unsafe_cases(kernel_, call.compiler);
    variants_->configs = call.configs;
    is_measured_ = call.ran() && names_its_code(call.compiler);
    const bool shows_none = call.ran() && call.compiler.empty();
    if (!kernel_.compiles || call.compiler == "interpreter" || (shows_none && !is_declared())) {
      if (call.configs > 1) kernel_.variants = variants_;
      return;
    }
    cost_ = !is_measured_ ? kAssumedCost : call.compiler == "flashinfer" ? kModuleCost : 1;
    if (is_measured_) {
      measure_keys(kernel_, compiler_, *first, *variants_);
    } else {
      assume_keys(signature_, *variants_);
    }
    choose_shared(*first);
    choose_own();
    variants_->spare = kDiagnosisBudget / cost_;
    if (is_measured_) variants_->code = code_;
    if (is_measured_) compiler_.build(admitted_);
    const auto findings = try_out(kernel_, plan_.execution, variants_->shared);
    if (is_measured_)
      std::ranges::copy(compiler_.stumbles(where_), std::back_inserter(kernel_.suspects));
    note_what_is_left_out();
    kernel_.notes.insert(kernel_.notes.end(), findings.begin(), findings.end());
  }

 private:
  [[nodiscard]] bool is_declared() const { return contains(kernel_.declared, "compiles"); }

  [[nodiscard]] bool is_open(const Case& c) const {
    return inconsistency(c).empty() && kernel_.takes(c) && holds(where_, c);
  }

  // Where it can be, the plain case, which probing has compiled. It is also the one whose
  // neighbours are compiled.
  std::optional<Case> first_case() {
    std::vector<Case> cases;
    for (const Case& c : plain_cases(kernel_)) {
      if (kernel_.has_backward && is_open(c.without("grad"))) cases.push_back(c.without("grad"));
      if (is_open(c)) cases.push_back(c);
    }
    if (cases.empty()) cases = candidates(kCandidatesForEach);
    const auto found = std::ranges::find_if(
        cases, [&](const Case& c) { return compiler_.ask(c).end != DryCall::End::refused; });
    if (found != cases.end()) return *found;
    // A function that reads its kernel's results back may raise in every dry call.
    Kernel copy = kernel_;
    WorkerPool pool(kernel_.command, 1);
    copy.domain.insert(copy.domain.end(), where_.begin(), where_.end());
    return find_plain_case(copy, pool, plan_.execution.timeout);
  }

  // One in four has any head dim, where a compilation is cheap.
  [[nodiscard]] std::vector<Case> candidates(int64_t count) const {
    static const Property any{.name = "variants", .draw = [](Draw& d) { return d.any_case(); }};
    Kernel wide = kernel_;
    wide.compiles = cost_ > 1;
    // Few kernels that nvcc builds take these, and each would cost a minute to find out.
    Where usual = where_;
    for (const Dimension& x : signature_.dimensions) {
      if (cost_ == kModuleCost && x.axis == Axis::channel && copies(x))
        usual.push_back({.key = x.name, .relation = "=", .values = {x.fallback}});
    }
    if (cost_ == kModuleCost)
      usual.push_back({.key = "dtype", .relation = "!=", .values = {"fp32"}});
    if (!generate(kernel_, any, usual, plan_.seed, 0)) usual = where_;
    std::vector<std::optional<Case>> drawn(count);
    parallel_for(count, plan_.execution.threads, [&](int64_t i) {
      drawn[i] = generate(i % 4 == 3 ? wide : kernel_, any, usual, plan_.seed, i);
    });
    std::vector<Case> cases;
    for (const auto& c : drawn) {
      if (!c) continue;
      // Fewer gradients would leave some of the variant's kernels unchecked.
      const Case whole = c->without("grad");
      cases.push_back(kernel_.has_backward && is_open(whole) ? whole : *c);
    }
    return cases;
  }

  // Where the compiler cannot be asked, the keys that are assumed to cost stand for the code.
  Code code_of(const Case& c) {
    if (is_measured_) return compiler_.ask(c).code;
    Case keys = c;
    std::erase_if(keys.keys, [&](const auto& x) {
      return variants_->free_keys.contains(x.first) || x.first == "seed" || x.first == "inputs";
    });
    return {keys.line()};
  }

  // Pays for the code that the case adds, if the total then stays within the limit.
  bool admit(const Case& c, double limit) {
    if (is_measured_ && compiler_.ask(c).end == DryCall::End::unknown) return false;
    Code all = code_of(c);
    all.insert(code_.begin(), code_.end());
    if (all.size() > code_.size() && double(cost_ * std::ssize(all)) > limit) return false;
    code_ = std::move(all);
    admitted_.push_back(c);
    return true;
  }

  [[nodiscard]] double budget() const { return kDefaultBudget * scale_; }

  void choose_shared(const Case& first) {
    // One model's cases need code of their own, which then gets the whole budget.
    const auto most = plan_.layers.empty() ? int64_t(std::ceil(kMostShared * scale_)) + 1 : 1;
    std::vector<Case> cases = candidates(kCandidatesForEach * most);
    cases.insert(cases.begin(), first);
    // Some of them will be refused.
    cases = by_new_pairs(std::move(cases), variants_->free_keys, 2 * most);
    if (cost_ == kModuleCost) {
      std::vector<Case> built = cases_of_first_modules(kernel_, compiler_, first);
      std::erase_if(built, [&](const Case& c) { return c == first || !is_open(c); });
      cases.insert(cases.begin() + 1, built.begin(), built.end());
    }
    // So few modules are afforded that all go to the shared variants.
    const double limit = cost_ == kModuleCost ? budget() : kSharedPart * budget();
    auto& shared = variants_->shared;
    for (const Case& drawn : cases) {
      if (std::ssize(shared) == most) break;
      const Case c = configured(drawn, std::ssize(shared));
      if (is_measured_ && !compiler_.ask(c).ran()) continue;
      if (is_measured_) variants_->configs = std::max(variants_->configs, compiler_.ask(c).configs);
      // Even the shortest run gets two variants, or the modules that probing has built.
      if (admit(c, shared.size() < (cost_ == kModuleCost ? 3 : 2) ? INFINITY : limit))
        shared.push_back({c});
    }
  }

  // The n-th variant's configuration. A prime step reaches all of them, and spreads the first few
  // over the tile sizes, which lists of configurations usually vary last.
  [[nodiscard]] Case configured(const Case& c, int64_t n) const {
    constexpr int64_t kStep = 7919;
    const Case other = simplified(c.with("config", n * kStep % variants_->configs));
    return holds(where_, other) ? other : c;
  }

  // Cases that differ from the first variant in one key, as the later calls of a property do.
  [[nodiscard]] Queue neighbours() const {
    const Case& c = variants_->shared[0].c;
    Queue queue{kNeighbours};
    if (!plan_.layers.empty()) return queue;
    const auto add = [&](const Case& other) {
      if (is_open(other) && !is_cheap(*variants_, other)) queue.cases.push_back(other);
    };
    add(c.with(signature_.dimensions[0].name, 1));
    for (const auto& dtype : dtype_names()) add(c.with("dtype", dtype));
    for (const Option& option : signature_.options) {
      const Case other = pruned(c.with(option.name, option.choices[1]));
      add(inconsistency(other).empty() ? other : other.with("grad", "none"));
    }
    return queue;
  }

  [[nodiscard]] bool has_modest_head_dims(const Case& c) const {
    return std::ranges::all_of(signature_.dimensions, [&](const Dimension& x) {
      return x.axis != Axis::channel ||
             c.integer(x.name) <= std::max(kLargestHeadDim, variants_->shared[0].c.integer(x.name));
    });
  }

  [[nodiscard]] std::vector<Queue> queues() const {
    std::vector<Queue> all{neighbours()};
    const auto add = [&](Queue& queue, const Property& property, int64_t index) {
      const auto c = generate(kernel_, property, where_, plan_.seed, index, plan_.layers);
      if (c && (!plan_.layers.empty() || has_modest_head_dims(*c))) queue.cases.push_back(*c);
    };
    for (const Property& property : all_properties()) {
      if (!is_asked(property, plan_)) continue;
      // No sample can vouch for the sizes that some draw.
      Queue own{.name = std::string(property.name), .may_be_free = !has_own_sizes(property.name)};
      std::set<int64_t> aimed;
      for (const Scenario& scenario : scenarios()) {
        const Draw draw(kernel_, where_, rc::Random(), scenario.first, 0);
        if (scenario_for(property.name, draw) != &scenario) continue;
        Queue& queue = all.emplace_back(std::string(scenario.name));
        // The rarer a scenario is, the fewer of its cases a run has.
        for (int64_t turn = 0; turn < kMostScenarioCases && turn * scenario.period < 256; ++turn)
          add(queue, property, scenario.first + turn * scenario.period);
        aimed.insert(scenario.first);
      }
      if (!has_own_variants(property.name)) continue;
      for (int64_t index = 0; index < int64_t(std::ceil(kMostOwnCases * scale_)) + 3; ++index) {
        if (!aimed.contains(index)) add(own, property, index);
      }
      all.insert(all.begin() + 1, std::move(own));
    }
    return all;
  }

  void choose_own() {
    if (is_measured_) measure_sizes(kernel_, compiler_, *variants_);
    kernel_.variants = variants_;
    std::vector<Queue> all = queues();
    size_t longest = 0;
    for (Queue& queue : all) {
      if (is_measured_) compiler_.ask(queue.cases);
      longest = std::max(longest, queue.cases.size());
      queue.may_be_free &= std::ranges::all_of(
          queue.cases, [&](const Case& c) { return std::ranges::includes(code_, code_of(c)); });
    }
    const double limit = cost_ == kModuleCost && plan_.layers.empty() ? 0 : budget();
    for (size_t turn = 0; turn < longest; ++turn) {
      for (Queue& queue : all) {
        if (turn < queue.cases.size() && admit(queue.cases[turn], limit))
          queue.admitted.push_back(queue.cases[turn]);
      }
    }
    for (const Case& c : all[0].admitted) variants_->shared.push_back({c});
    if (is_measured_) measure_sizes(kernel_, compiler_, *variants_);
    for (Queue& queue : std::span(all).subspan(1)) {
      if (queue.name == "layout") variants_->free_placement = queue.may_be_free;
      if (queue.may_be_free) continue;
      // Refused cases cost nothing, and would crowd out the others. One shows the refusal.
      int refusals = 0;
      std::erase_if(queue.admitted, [&](const Case& c) {
        return is_measured_ && !compiler_.ask(c).ran() && ++refusals > 1;
      });
      variants_->own[queue.name] = queue.admitted;
      if (queue.admitted.empty() && !queue.cases.empty()) unafforded_.push_back(queue.name);
    }
  }

  void note_what_is_left_out() {
    std::vector<std::string> keys{"dtype"};
    for (const Dimension& x : signature_.dimensions) {
      const bool varies = std::ranges::any_of(variants_->shared, [&](const Variant& variant) {
        const auto tried = variant.sizes.find(x.name);
        return tried != variant.sizes.end() &&
               std::ranges::count_if(tried->second, [](const auto& y) { return y.second; }) > 2;
      });
      const bool is_batch = x.axis == Axis::batch;
      if (!variants_->free_keys.contains(x.name) && !varies && !is_batch) keys.push_back(x.name);
    }
    for (const Option& x : signature_.options) {
      const auto sets = [&](const Case& c) { return c.text(x.name) != x.choices[0]; };
      if (!x.of_inputs && !variants_->free_keys.contains(x.name) &&
          std::ranges::any_of(admitted_, sets))
        keys.push_back(x.name);
    }
    kernel_.notes.push_back(fmt::format(
        "other combinations of {} than those of {} compiled variants; another --seed or more "
        "--cases compiles others",
        join(keys, ", "), variants_->shared.size()));
    if (unafforded_.empty()) return;
    kernel_.notes.push_back("cases that would have needed more compilations: " +
                            join(unafforded_, ", "));
  }

  Kernel& kernel_;
  const Signature& signature_;
  const Plan& plan_;
  const Where where_;
  Compiler compiler_;
  const double scale_;  // of the budget, against that of a default run
  const std::shared_ptr<Variants> variants_ = std::make_shared<Variants>();
  bool is_measured_ = false;
  int64_t cost_ = 1;  // of one piece of code
  Code code_;         // that has been paid for
  std::vector<Case> admitted_;
  std::vector<std::string> unafforded_;
};

}  // namespace

void choose_variants(Kernel& kernel, const Plan& plan) {
  // JAX compiles for every shape, so no two cases would share a variant.
  const bool compiles_each_shape = kernel.versions.contains("jax");
  // With compiles=False, the configurations of its autotuners are still drawn.
  const bool may_autotune = kernel.is_function && contains(kernel.declared, "compiles") &&
                            kernel.versions.contains("triton");
  if (!(kernel.compiles || may_autotune) || kernel.variants || plan.only_given ||
      compiles_each_shape)
    return;
  const Phase phase("choosing variants", kernel.name);
  Chooser(kernel, plan).run();
}

}  // namespace attncheck::inline runner
