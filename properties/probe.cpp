// Starts from one plain case, varies one feature at a time, and turns the refusals into a domain.
#include "properties/probe.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/property.hpp"

namespace attncheck {
namespace {

using nlohmann::json;
using Sizes = std::vector<int64_t>;
using Words = std::vector<std::string>;

bool copies(const Dimension& dimension) {
  return !dimension.fallback.empty() && !parse_integer(dimension.fallback);
}

Sizes sizes_to_try(Axis axis, bool compiles) {
  switch (axis) {
    case Axis::batch:
      return {0, 1, 2, 3, 5};
    case Axis::head:
      return {1, 2, 3, 4, 6, 16};
    case Axis::token:
      return {0, 1, 2, 16, 17, 32, 48, 64, 96, 127, 128, 136, 192, 256, 384, 512, 1024};
    case Axis::channel:
      if (compiles) return {8, 16, 32, 33, 40, 64, 80, 128, 256, 512};
      return {1, 8, 16, 20, 32, 33, 34, 40, 48, 64, 80, 96, 128, 192, 256, 320, 512};
  }
  return {};
}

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

bool brings(const Signature& signature, const Option& option, bool inputs) {
  return std::ranges::any_of(signature.operands, [&](const Operand& x) {
    const auto names_it = [&](const auto& need) { return split(need, "=")[0] == option.name; };
    return (inputs ? x.role <= Role::index : x.role == Role::output) &&
           std::ranges::any_of(x.needs, names_it);
  });
}

Words cache_dtypes(const Kernel& kernel) {
  Words dtypes = names_of(kCacheDTypes);
  std::erase_if(dtypes, [&](const auto& name) { return !contains(kernel.options, name); });
  return dtypes;
}

Case with_cache(Case c, const std::string& dtype) {
  for (const Operand& operand : c.signature->operands) {
    if (operand.cache) c = c.with(operand.name + ".dtype", dtype);
  }
  return c;
}

// What a function may always need: another choice, one optional tensor, or all of them.
std::vector<Case> variants(const Kernel& kernel, const Case& c) {
  std::vector<Case> cases{c};
  Case all = c;
  for (const Option& option : c.signature->options) {
    if (option.of_inputs) continue;
    if (option.opt_in ? !brings(*c.signature, option, true) : option.numeric) continue;
    // Of pages, the largest is the one that most kernels take.
    Words choices = option.numeric ? Words{option.choices.back()} : option.choices;
    std::erase_if(choices, [&](const auto& x) {
      return x == c.text(option.name) || (option.opt_in && !contains(kernel.options, option.name));
    });
    for (const auto& choice : choices) {
      cases.push_back(c.with(option.name, choice));
      if (!option.opt_in) continue;
      if (all.text(option.name) != c.text(option.name)) continue;
      if (kernel.takes(all.with(option.name, choice))) all = all.with(option.name, choice);
    }
  }
  if (std::ranges::count(cases, all) == 0) cases.push_back(all);
  for (const auto& dtype : cache_dtypes(kernel)) {
    cases.insert(cases.end(), {with_cache(c, dtype), with_cache(all, dtype)});
  }
  return cases;
}

// In each, the axes differ in size, so that a function which confuses two of them shows it.
std::vector<Case> plain_cases(const Kernel& kernel) {
  const Signature& signature = kernel.op->signature;
  std::vector<Case> cases;
  for (const auto& [b, h, t, d] : {Index{2, 4, 128, 64}, {1, 8, 256, 128}, {2, 4, 64, 32}}) {
    const std::map<Axis, int64_t> sizes{
        {Axis::batch, b}, {Axis::head, h}, {Axis::token, t}, {Axis::channel, d}};
    Case c{.signature = &signature, .keys = {{"grad", "none"}}};
    for (const auto& dimension : signature.dimensions) {
      if (!copies(dimension)) c = c.with(dimension.name, sizes.at(dimension.axis));
    }
    for (const Clause& clause : kernel.domain) {
      const bool is_option = std::ranges::count(signature.options, clause.key, &Option::name) > 0;
      if (is_option && clause.relation == "=" && !clause.holds(c))
        c = c.with(clause.key, clause.values[0]);
    }
    for (const char* dtype : {"bf16", "fp16", "fp32"}) {
      std::ranges::copy(variants(kernel, c.with("dtype", dtype)), std::back_inserter(cases));
    }
  }
  std::erase_if(cases,
                [&](const Case& c) { return !inconsistency(c).empty() || !kernel.takes(c); });
  if (!cases.empty()) return cases;
  const Where plain = parse_where(signature, "grad=none inputs=normal");
  if (const auto c = generate(kernel, find_property("accuracy"), plain, 0, 0)) cases.push_back(*c);
  return cases;
}

bool is_refusal(const Reply& reply) {
  return reply.status == "unsupported" || reply.status == "exception";
}

class Probe {
 public:
  Probe(Kernel& kernel, WorkerPool& pool, double timeout)
      : kernel_(kernel), signature_(kernel.op->signature), pool_(pool), timeout_(timeout) {}

  void run() {
    const Reply reply = find_plain_case();
    if (reply.status != "ok") return;
    const std::string lse = json::parse(reply.json).value("lse", "");
    if (kernel_.has_backward) find_backward();
    find_outputs();
    if (!kernel_.declares_limits) find_limits();
    if (!lse.empty()) {
      kernel_.has_lse = true;
      kernel_.command.push_back("lse=" + lse);
      kernel_.flags.insert(kernel_.flags.end(), {"--declare", "lse=" + lse});
      found_.push_back(fmt::format("lse=\"{}\"", lse));
    }
    if (clauses_.empty()) return;
    found_.insert(found_.begin(), fmt::format("domain=\"{}\"", join(clauses_, " ")));
    kernel_.notes.push_back(
        fmt::format("most of what it refused when probed; to declare the rest as its domain:\n"
                    "  @attncheck.declare({})",
                    join(found_, ", ")));
    for (const auto& [kind, example] : said_) kernel_.notes.push_back("  it said: " + example);
  }

 private:
  Reply call(const Case& c) {
    Trial trial(kernel_, pool_, c, {.timeout = timeout_});
    const Call call{.c = trial.c, .inputs = &trial.inputs()};
    Reply reply = trial.send(*pool_.lease(), call, Arena(call, kernel_, 1));
    spdlog::debug("probe: {} {} {}", reply.status, c.line(), printable(reply.message));
    // Each further one would cost a timeout or a new worker, and the run will report it.
    broken_ +=
        reply.status == "hang" ? kMostBroken : reply.status == "crash" || reply.status == "fault";
    return reply;
  }

  [[nodiscard]] bool is_open(const Case& c) const {
    return inconsistency(c).empty() && kernel_.takes(c);
  }

  bool refuses(const Case& c) {
    if (broken_ >= kMostBroken) return false;
    const Reply reply = call(c);
    if (!is_refusal(reply)) return false;
    // An exception may be a bug and no limit, so each kind is shown.
    const std::string line = reply.message.substr(0, reply.message.find('\n')).substr(0, 120);
    said_.emplace(join(split(line, "0123456789"), ""),
                  line + "  (" + c.line().substr(signature_.name.size() + 1) + ")");
    return true;
  }

  void narrow(const std::string& clause) {
    clauses_.push_back(clause);
    kernel_.domain.push_back(parse_where(signature_, clause).at(0));
  }

  Reply find_plain_case() {
    const auto cases = plain_cases(kernel_);
    Reply first;
    for (const Case& c : cases) {
      plain_ = c;
      Reply reply = call(c);
      if (!is_refusal(reply)) return reply;
      if (first.status != "exception") first = std::move(reply);
    }
    if (cases.empty() || kernel_.declares_limits) return first;
    spdlog::warn("{} refused all {} plain cases, such as '{}':\n{}", printable(kernel_.name),
                 cases.size(), cases[0].line(),
                 printable(json::parse(first.json).value("traceback", first.message)));
    for (const auto& layout : other_layouts(kernel_)) {
      const std::string declared = std::exchange(kernel_.layout, layout);
      const bool taken = std::ranges::any_of(cases, [&](const Case& c) { return !refuses(c); });
      kernel_.layout = declared;
      if (!taken) continue;
      kernel_.notes.push_back(fmt::format(
          "its own layout: it takes a plain case once you declare layout=\"{}\"", layout));
      break;
    }
    return first;
  }

  // A backward pass that exists and raises is left for the run to count.
  void find_backward() {
    if (!is_open(plain_.without("grad"))) return;
    const Reply reply = call(plain_.without("grad"));
    if (!kernel_.may_lack_backward || reply.json.empty()) return;
    const json said = json::parse(reply.json);
    if (!said.value("forward_only", false) && (kernel_.declares_limits || !is_refusal(reply)))
      return;
    kernel_.has_backward = false;
    kernel_.flags.insert(kernel_.flags.end(), {"--declare", "backward=False"});
    kernel_.notes.push_back("gradients: " + said.value("backward_refusal", reply.message));
    found_.emplace_back("backward=False");
  }

  // Whether it returns an optional output for which it has no parameter.
  void find_outputs() {
    for (const Option& option : signature_.options) {
      if (!brings(signature_, option, false) || contains(kernel_.parameters, option.name)) continue;
      const Case c = plain_.with(option.name, option.choices[1]);
      if (!is_open(c) || !is_refusal(call(c))) continue;
      const std::string clause = option.name + "=" + option.choices[0];
      kernel_.domain.push_back(parse_where(signature_, clause).at(0));
    }
  }

  void find_limits() {
    Words dtypes;
    for (const auto& dtype : kDTypes) dtypes.emplace_back(dtype.name);
    vary_word("dtype", dtypes);
    for (const Option& option : signature_.options) {
      if (!option.of_inputs && !takes_extremes(option)) vary_word(option.name, option.choices);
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
             return value == plain_.text(option.name) || (is_open(c) && !refuses(c));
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
    if (!refuses(with_cache(plain_, plain_.text("dtype")))) {
      if (!refused) return;
      std::ranges::copy(names_of(kDTypes), std::back_inserter(taken));
    }
    for (const Operand& operand : signature_.operands) {
      if (operand.cache && !taken.empty()) narrow(operand.name + ".dtype=" + join(taken, ","));
    }
  }

  void vary_word(const std::string& key, const Words& values) {
    Words taken{plain_.text(key)};
    Words refused;
    for (const auto& value : values) {
      const Case c = plain_.with(key, value);
      if (value != taken[0] && is_open(c)) (refuses(c) ? refused : taken).push_back(value);
    }
    if (refused.empty()) return;
    const auto not_positive = [](const std::string& x) { return parse_real(x).value_or(1) <= 0; };
    const bool by_sign =
        std::ranges::all_of(refused, not_positive) && std::ranges::none_of(taken, not_positive);
    narrow(by_sign ? key + ">0" : key + "=" + join(taken, ","));
  }

  // Whether a dimension that copies another by default has sizes of its own to try.
  bool vary_apart(const Dimension& dimension) {
    const auto& [name, axis, other] = dimension;
    const auto takes = [&](int64_t size) {
      const Case c = plain_.with(dimension.name, size);
      return is_open(c) && !refuses(c);
    };
    const bool below = takes(plain_.integer(name) / 2);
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
    // Half of the plain size may be refused for itself, as by a kernel with large tiles.
    const bool below_when_larger = [&] {
      const Case c = plain_.with(dimension.fallback, plain_.integer(dimension.name) * 2)
                         .with(dimension.name, plain_.integer(dimension.name));
      return below || (is_open(c) && !refuses(c));
    }();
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
      Case c = pinned.with(dimension.name, size);
      if (!is_open(c)) c = plain_.with(dimension.name, size);
      if (is_open(c)) (refuses(c) ? refused : taken).push_back(size);
    }
    if (taken.empty()) return;
    for (const auto& clause : size_clauses(dimension.name, taken, refused)) narrow(clause);
  }

  static constexpr int kMostBroken = 2;

  std::map<std::string, std::string> said_;  // one refusal of each kind
  Kernel& kernel_;
  const Signature& signature_;
  WorkerPool& pool_;
  double timeout_;
  Case plain_;
  int broken_ = 0;
  Words clauses_;
  Words found_;  // keywords of the declaration to paste
};

}  // namespace

void probe(Kernel& kernel, WorkerPool& pool, double timeout) { Probe(kernel, pool, timeout).run(); }

}  // namespace attncheck
