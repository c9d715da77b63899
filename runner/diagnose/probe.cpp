// Starts from one plain case, varies one feature at a time, and turns the refusals into a domain.
#include "runner/diagnose/probe.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "fixtures/errors.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"
#include "properties/ordinary.hpp"
#include "properties/refusal.hpp"
#include "runner/diagnose/probe_cases.hpp"
#include "runner/variants/compiler.hpp"
#include "runner/variants/modules.hpp"
#include "runner/variants/unsafe_cases.hpp"

namespace attncheck::inline runner {
namespace {

using nlohmann::json;
using Sizes = std::vector<int64_t>;
using Words = std::vector<std::string>;

// A range and a multiple where those explain every refusal, else the list of what was taken.
Words size_clauses(const std::string& name, const Sizes& taken, Sizes refused) {
  Words clauses;
  const int64_t step = std::reduce(taken.begin(), taken.end(), int64_t{0},
                                   [](int64_t a, int64_t b) { return std::gcd(a, b); });
  if (step > 1 && std::erase_if(refused, [&](int64_t x) { return x % step != 0; }) > 0) {
    clauses.push_back(fmt::format("{}%{}=0", name, step));
  }
  const auto [least, most] = std::ranges::minmax(taken);
  if (std::erase_if(refused, [least = least](int64_t x) { return x < least; }) > 0) {
    clauses.push_back(fmt::format("{}>={}", name, least));
  }
  if (std::erase_if(refused, [most = most](int64_t x) { return x > most; }) > 0) {
    clauses.push_back(fmt::format("{}<={}", name, most));
  }
  if (refused.empty() && (least != most || clauses.empty())) return clauses;
  Words values;
  for (const int64_t size : taken) values.push_back(std::to_string(size));
  return {name + "=" + join(values, ",")};
}

// Of the forward pass, for whatever reason.
bool has_raised(const Reply& reply) { return reply.raised && reply.status != "ok"; }

class Probe {
 public:
  Probe(Kernel& kernel, WorkerPool& pool, double timeout)
      : kernel_(kernel), signature_(kernel.op->signature), pool_(pool), timeout_(timeout) {}

  std::optional<Case> find_plain_case(const Where& preferred, std::string* refusal) {
    auto cases = plain_cases(kernel_);
    std::ranges::stable_partition(cases, [&](const Case& c) { return holds(preferred, c); });
    Reply first;
    for (const Case& c : cases) {
      Reply reply = call(c);
      if (!has_raised(reply)) return c;
      if (first.status != "exception") first = std::move(reply);
    }
    if (refusal != nullptr && !cases.empty()) {
      *refusal =
          fmt::format("{} raised an exception in each of {} simple trial calls, such as '{}':\n{}",
                      printable(kernel_.name), cases.size(), cases[0].line(),
                      printable(json::parse(first.json).value("traceback", first.message)));
    }
    return std::nullopt;
  }

  void run(const Case& plain, const Where& where) {
    if (std::ranges::count(kernel_.suspects, plain) > 0) return;
    plain_ = plain;
    std::ranges::copy_if(where, std::back_inserter(upper_limits_), [](const Clause& x) {
      const auto is_number = [](const std::string& value) { return !!parse_integer(value); };
      return contains({"<", "<=", "="}, x.relation) && x.modulus.empty() &&
             std::ranges::all_of(x.values, is_number);
    });
    const Reply reply = call(plain);
    if (reply.status != "ok") return;
    const std::string compiler = compiler_of(reply);
    rule_out_unsafe_cases(kernel_, compiler);
    if (!contains(kernel_.declared, "compiles")) kernel_.compiles = !compiler.empty();
    if (kernel_.compiles && names_its_code(compiler)) compile_ahead(reply);
    find_all(reply);
  }

 private:
  // Goes through probing with dry calls, to learn which code it needs, and compiles that on all
  // cores. A function on which dry calls do not work is probed with real calls alone.
  void compile_ahead(const Reply& reply) {
    compiler_ = std::make_shared<Compiler>(kernel_, timeout_, available_threads());
    if (!compiler_->ask(plain_).ran()) return compiler_.reset();
    Kernel copy = kernel_;
    Probe rehearsal(copy, pool_, timeout_);
    rehearsal.plain_ = plain_;
    rehearsal.upper_limits_ = upper_limits_;
    rehearsal.compiler_ = compiler_;
    const auto& wanted = rehearsal.wanted_.emplace();
    rehearsal.find_all(reply);
    compiler_->build(wanted);
  }

  // Whether the function's own checks, which a dry call runs, are enough to go by. Triton's limits
  // are on dtypes, options and head dims. A module of FlashInfer takes too long to build for any.
  bool is_left_uncompiled(const Case& c) {
    const DryCall plain = compiler_->ask(plain_);
    const DryCall call = compiler_->ask(c);
    if (!call.ran() || call.runs_on(plain.code)) return false;
    if (plain.compiler == "flashinfer") return true;
    Case same_sizes = c;
    for (const Dimension& x : signature_.dimensions) {
      if (x.axis == Axis::channel && !copies(x)) continue;
      same_sizes = plain_.keys.contains(x.name) ? same_sizes.with(x.name, plain_.text(x.name))
                                                : same_sizes.without(x.name);
    }
    return simplified(same_sizes) == simplified(plain_);
  }

  void find_all(const Reply& reply) {
    const std::string lse = json::parse(reply.json).value("lse", "");
    if (const std::string result = json::parse(reply.json).value("unjudged", ""); !result.empty()) {
      kernel_.notes.push_back(result);
    }
    find_outputs();
    if (!kernel_.declares_limits) find_limits();
    if (!wanted_) confirm_refusals();
    if (kernel_.has_backward && kernel_.may_lack_backward) find_backward();
    if (compiler_ && !kernel_.declares_limits) vary_groups();
    if (!lse.empty()) {
      kernel_.has_lse = true;
      declare("lse=" + lse);
      found_.push_back(fmt::format("lse=\"{}\"", lse));
    }
    if (clauses_.empty()) return;
    found_.insert(found_.begin(), fmt::format("domain=\"{}\"", join(clauses_, " ")));
    kernel_.notes.push_back(
        fmt::format("cases outside the limits that trial calls found. To declare these limits:\n"
                    "  @attncheck.declare({})",
                    join(found_, ", ")));
    if (skipped_long_cases_)
      kernel_.notes.emplace_back(
          "  under --where, long cases were not tried: a limit may be missing");
    for (const auto& [kind, example] : said_)
      kernel_.notes.push_back("  outside them it raised " + example);
  }

  // The run starts with it, since its own cases might miss the fault.
  void suspect(const Case& c) {
    auto& suspects = kernel_.suspects;
    if (suspects.size() < kMostSuspects && std::ranges::count(suspects, c) == 0)
      suspects.push_back(c);
  }

  // A reply without JSON stands for a dry call. Only a real call can count against the kernel.
  Reply call(const Case& c) {
    if (compiler_ && is_left_uncompiled(c)) return {.status = "ok"};
    if (!wanted_) return call_in(pool_, c);
    wanted_->push_back(c);
    if (compiler_->ask(c).end != DryCall::End::refused) return {.status = "ok"};
    return {.status = "unsupported", .raised = Raised{.stated = true}};
  }

  Reply call_in(WorkerPool& pool, const Case& c) {
    Trial trial(kernel_, pool, c, {.timeout = timeout_});
    const Call call{.c = trial.c, .inputs = &trial.inputs()};
    Phase::count_call();
    Reply reply = trial.send(*pool.lease(), call, Arena(call, kernel_, 1));
    spdlog::debug("probe: {} {} {}", reply.status, c.line(), printable(reply.message));
    // Each further one would cost a timeout or a new worker, and the run will report it.
    broken_ +=
        reply.status == "hang" ? kMostBroken : reply.status == "crash" || reply.status == "fault";
    if (contains({"crash", "fault", "hang", "error"}, reply.status)) suspect(c);
    if (reply.status == "ok" && !c.has_backward() && is_ordinary(c)) taken_.push_back(c);
    return reply;
  }

  [[nodiscard]] bool is_open(const Case& c) const {
    return inconsistency(c).empty() && kernel_.takes(c);
  }

  void declare(const std::string& declaration) {
    kernel_.command.push_back(declaration);
    kernel_.flags.insert(kernel_.flags.end(), {"--declare", declaration});
  }

  // The verdict shows one refusal of each kind.
  void note_refusal(const Case& c, const Reply& reply) {
    const Words lines = split(reply.message, "\n");
    // Triton's compile errors start with a position, and end with their cause.
    const std::string line =
        lines.empty() ? "" : (lines[0].ends_with(':') ? lines.back() : lines[0]).substr(0, 120);
    said_.emplace(join(split(line, "0123456789"), ""),
                  line + "  (" + c.line().substr(signature_.name.size() + 1) + ")");
  }

  // What an accident on a case may turn out to be, other than a fault.
  enum class Excuse {
    none,
    feature,  // the lack of a feature that no signature promises, such as GQA or a dtype
  };

  // A fault counts as taken, so that the run draws such cases.
  bool refuses(const Case& c, Excuse excuse = Excuse::none) {
    if (broken_ >= kMostBroken) return false;
    const Reply reply = call(c);
    if (!reply.raised || reply.status == "ok") return false;
    const bool is_limit =
        !is_fault(kernel_, c, *reply.raised) || (excuse == Excuse::feature && always_raises(c));
    if (is_limit) {
      note_refusal(c, reply);
      if (!reply.raised->stated && is_ordinary(c)) refused_.push_back(c);
    } else {
      suspect(c);
    }
    return is_limit;
  }

  // A plan that is kept from the plain case can make a kernel turn down what it otherwise takes.
  void confirm_refusals() {
    WorkerPool fresh(kernel_.command, 1);
    for (const Case& c : refused_) {
      if (call_in(fresh, c).status != "ok") continue;
      kernel_.doubt = fmt::format(
          "it refused '{}' after other calls, and takes it in a new process. Its limits depend on "
          "what it keeps between calls: mend that, or declare its domain",
          c.line());
      return;
    }
  }

  // The plain case comes last, to show that the kernel has not just stopped working.
  bool always_raises(const Case& c) {
    const auto raises = [&](const Case& x) { return !is_open(x) || has_raised(call(x)); };
    return std::ranges::all_of(siblings(c), raises) && !has_raised(call(plain_));
  }

  void narrow(const std::string& clause) {
    clauses_.push_back(clause);
    kernel_.domain.push_back(parse_where(signature_, clause).at(0));
  }

  // It has none only if no case that it took gives gradients. One that raises is left to the run.
  void find_backward() {
    std::vector<Case> cases = siblings(plain_);
    cases.insert(cases.begin(), plain_);
    cases.insert(cases.end(), taken_.begin(), taken_.end());
    std::string reason;
    bool refused = false;
    for (const Case& forward : cases) {
      const Case c = forward.without("grad");
      if (!is_open(c) || (compiler_ && is_left_uncompiled(c))) continue;
      const Reply reply = call(c);
      if (!reply.raised) {
        if (reply.status != "ok") return;
        kernel_.may_lack_backward = false;
        return declare("backward=True");
      }
      // Some functions cannot even be called on tensors that want a gradient.
      const bool lacks =
          reply.raised->absent || (has_raised(reply) && !is_fault(kernel_, c, *reply.raised));
      if (!lacks && is_fault(kernel_, c, *reply.raised)) return suspect(c);
      refused |= !lacks && !has_raised(reply);
      if (lacks && reason.empty()) reason = reply.raised->message;
    }
    if (refused || reason.empty()) return;
    kernel_.has_backward = false;
    declare("backward=False");
    kernel_.notes.push_back("gradients: " + reason);
    found_.emplace_back("backward=False");
  }

  // A Triton kernel may put the heads of a group into one tile, whose size must be a power of 2.
  // Some do so only in their backward pass.
  void vary_groups() {
    for (const Dimension& dimension : signature_.dimensions) {
      if (dimension.axis != Axis::head || !copies(dimension)) continue;
      const Case start = kernel_.has_backward ? plain_.without("grad") : plain_;
      for (const auto& [more, fewer] : {std::pair(dimension.name, dimension.fallback),
                                        std::pair(dimension.fallback, dimension.name)}) {
        const Case c = start.with(more, 6).with(fewer, 2);
        if (!is_open(c) || !kernel_.has_backward) continue;
        const Reply reply = call(c);
        if (!reply.raised || !reply.raised->tile_limit) continue;
        note_refusal(c, {.message = reply.raised->message});
        narrow(fmt::format("{}{}!={}->{}=2,4,8,16,32,64", has_raised(reply) ? "" : "grad!=none->",
                           more, fewer, more));
      }
    }
  }

  // Whether it returns an optional output for which it has no parameter.
  void find_outputs() {
    for (const Option& option : signature_.options) {
      if (!brings(signature_, option, false) || contains(kernel_.parameters, option.name)) continue;
      const Case c = plain_.with(option.name, option.choices[1]);
      if (!is_open(c) || call(c).status != "unsupported") continue;
      const std::string clause = option.name + "=" + option.choices[0];
      kernel_.domain.push_back(parse_where(signature_, clause).at(0));
    }
  }

  void find_limits() {
    Words dtypes;
    std::ranges::copy(dtype_names(), std::back_inserter(dtypes));
    vary_word("dtype", dtypes, kernel_.declares_dtypes ? Words{} : dtypes);
    for (const Option& option : signature_.options) {
      if (option.of_inputs || takes_extremes(option)) continue;
      // A function may always need a tensor that the operator leaves optional.
      Words with_less = option.choices;
      std::erase_if(with_less, [&](const std::string& value) {
        const Case c = plain_.with(option.name, value);
        return std::ranges::all_of(plain_.operands(),
                                   [&](const Operand* x) { return !x->is_input() || c.has(*x); });
      });
      vary_word(option.name, option.choices, with_less);
    }
    vary_cache();
    Words independent;
    for (const auto& dimension : signature_.dimensions) {
      if (!copies(dimension) || vary_apart(dimension)) independent.push_back(dimension.name);
    }
    for (const auto& dimension : signature_.dimensions) {
      if (contains(independent, dimension.name)) vary_size(dimension, independent);
    }
  }

  // Where an opt-in number may be off, least and greatest, those between are not tried.
  bool takes_extremes(const Option& option) {
    const Words& all = option.choices;
    return option.opt_in && option.numeric &&
           std::ranges::all_of(Words{all[0], all[1], all.back()}, [&](const std::string& value) {
             const Case c = plain_.with(option.name, value);
             return value == plain_.text(option.name) || (is_open(c) && !has_raised(call(c)));
           });
  }

  void vary_cache() {
    Words taken;
    bool refused = false;
    Words dtypes = cache_dtypes(kernel_);
    if (dtypes.empty()) return;
    for (const auto& dtype : dtypes) {
      const Case c = with_cache(plain_, dtype);
      if (is_open(c) && refuses(c)) {
        refused = true;
      } else {
        taken.push_back(dtype);
      }
    }
    if (!refuses(with_cache(plain_, plain_.text("dtype")), Excuse::feature)) {
      if (!refused) return;
      std::ranges::copy(dtype_names(), std::back_inserter(taken));
    }
    for (const Operand& operand : signature_.operands) {
      if (!operand.narrow.empty() && !taken.empty())
        narrow(operand.name + ".dtype=" + join(taken, ","));
    }
  }

  // `features` are the values that the signature does not promise.
  void vary_word(const std::string& key, const Words& values, const Words& features) {
    Words taken{plain_.text(key)};
    Words refused;
    for (const auto& value : values) {
      const Case c = plain_.with(key, value);
      if (value == taken[0] || !is_open(c)) continue;
      const Excuse excuse = contains(features, value) ? Excuse::feature : Excuse::none;
      (refuses(c, excuse) ? refused : taken).push_back(value);
    }
    if (refused.empty()) return;
    const auto not_positive = [](const std::string& x) { return parse_real(x).value_or(1) <= 0; };
    const bool by_sign =
        std::ranges::all_of(refused, not_positive) && std::ranges::none_of(taken, not_positive);
    const std::string premise = taken.size() == 1 ? cause_of_refusal(key, refused[0]) : "";
    narrow(premise + (by_sign ? key + ">0" : key + "=" + join(taken, ",")));
  }

  // A kernel may take an option only beside another, as a window only beside a causal mask. Returns
  // what the plain case lacks, as in "causal=none->", or nothing.
  std::string cause_of_refusal(const std::string& key, const std::string& value) {
    const auto& options = signature_.options;
    const auto own = std::ranges::find(options, key, &Option::name);
    for (const Option& other : options) {
      if (own == options.end() || !own->opt_in || other.opt_in || other.numeric || other.of_inputs)
        continue;
      for (const auto& choice : other.choices) {
        const Case c = plain_.with(key, value).with(other.name, choice);
        if (choice != plain_.text(other.name) && is_open(c) && !has_raised(call(c)))
          return other.name + "=" + plain_.text(other.name) + "->";
      }
    }
    return "";
  }

  // Whether a dimension that copies another by default has sizes of its own to try.
  bool vary_apart(const Dimension& dimension) {
    const auto& [name, axis, other] = dimension;
    const int64_t plain = plain_.integer(name);
    // Half of the plain size may be refused for itself, as by a kernel with large tiles.
    const Case half_when_larger = plain_.with(other, plain * 2).with(name, plain);
    // A kernel that takes one of two unequal sizes has the feature, and must not stumble on the
    // other.
    const auto runs = [&](const Case& c) { return is_open(c) && !has_raised(call(c)); };
    const bool has_feature = axis != Axis::head && (runs(plain_.with(name, plain / 2)) ||
                                                    runs(plain_.with(name, plain * 2)));
    const Excuse excuse = has_feature ? Excuse::none : Excuse::feature;
    const auto takes = [&](int64_t size) {
      const Case c = plain_.with(dimension.name, size);
      return size > 0 && is_open(c) && !refuses(c, excuse);
    };
    const bool below = takes(plain / 2);
    if (axis == Axis::head) {
      // There are fewer KV heads than query heads, or more value heads than key heads.
      if (below || takes(plain_.integer(name) * 2)) return false;
      const bool one = takes(1);
      const bool tried = is_open(plain_.with(name, plain_.integer(name) / 2)) ||
                         is_open(plain_.with(name, plain_.integer(name) * 2));
      if (tried || (!one && is_open(plain_.with(name, 1))))
        narrow(name + (one ? "=1," : "=") + other);
      return false;
    }
    const bool above = takes(plain_.integer(name) * 2);
    const bool below_when_larger =
        below || (is_open(half_when_larger) && !refuses(half_when_larger, excuse));
    if (!above || !below_when_larger) {
      narrow(name + (above ? ">=" : below_when_larger ? "<=" : "=") + other);
    }
    return above || below_when_larger;
  }

  void vary_size(const Dimension& dimension, const Words& independent) {
    Case pinned = plain_;
    for (const auto& name : independent) pinned = pinned.with(name, plain_.integer(name));
    Sizes taken;
    Sizes refused;
    for (const int64_t size : sizes_to_try(dimension.axis, kernel_.compiles)) {
      // Long cases take a slow function minutes, which is why users limit the lengths.
      if (dimension.axis == Axis::token && size > kAlwaysProbedTokens &&
          !allows(upper_limits_, signature_, dimension.name, std::to_string(size))) {
        skipped_long_cases_ = true;
        continue;
      }
      Case c = pinned.with(dimension.name, size);
      if (!is_open(c)) c = plain_.with(dimension.name, size);
      if (is_open(c)) (refuses(c) ? refused : taken).push_back(size);
    }
    if (taken.empty()) return;
    for (const auto& clause : size_clauses(dimension.name, taken, refused)) narrow(clause);
  }

  static constexpr int64_t kAlwaysProbedTokens = 256;  // two of the largest usual tiles
  static constexpr int kMostBroken = 2;
  static constexpr size_t kMostSuspects = 8;  // more would use up --max-failures on one cause

  std::map<std::string, std::string> said_;  // one refusal of each kind
  Kernel& kernel_;
  const Signature& signature_;
  WorkerPool& pool_;
  double timeout_;
  Case plain_;
  Where upper_limits_;                       // those of --where
  std::shared_ptr<Compiler> compiler_;       // null where dry calls tell nothing
  std::optional<std::vector<Case>> wanted_;  // in a rehearsal: the cases that need real calls
  std::vector<Case> refused_;                // ordinary ones, by an exception
  std::vector<Case> taken_;                  // ordinary ones, without gradients
  bool skipped_long_cases_ = false;
  int broken_ = 0;
  Words clauses_;
  Words found_;  // keywords of the declaration to paste
};

}  // namespace

std::optional<Case> find_plain_case(Kernel& kernel, WorkerPool& pool, double timeout,
                                    const Where& preferred, std::string* refusal) {
  build_first_modules(kernel, timeout);
  return Probe(kernel, pool, timeout).find_plain_case(preferred, refusal);
}

void probe_limits(Kernel& kernel, WorkerPool& pool, const Case& plain, double timeout,
                  const Where& where) {
  Probe(kernel, pool, timeout).run(plain, where);
}

}  // namespace attncheck::inline runner
