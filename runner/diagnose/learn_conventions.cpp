// Finds which problem a kernel solves when it is given a plain case.
#include <spdlog/spdlog.h>
#include <spdlog/stopwatch.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <set>

#include "fixtures/placement.hpp"
#include "fixtures/text.hpp"
#include "runner/diagnose/learn.hpp"
#include "runner/diagnose/probe.hpp"
#include "runner/diagnose/sample.hpp"

namespace attncheck::inline runner {
namespace {

using Words = std::vector<std::string>;

bool has_option(const Case& c, const std::string& name) {
  return std::ranges::count(c.signature->options, name, &Option::name) > 0;
}

// The kernel as it is once the user has pasted these declarations, with a new spare worker.
Kernel redeclared(const Kernel& kernel, KernelRequest request, const Words& learned) {
  request.name = kernel.name;
  request.keep_worker = true;
  request.declarations.insert(request.declarations.end(), learned.begin(), learned.end());
  Kernel changed = declared_kernels(request).at(0);
  changed.declared = kernel.declared;
  changed.learned = learned;
  return changed;
}

// Of the output that is farthest from those of that case.
double distance_to(const Sampler& sampler, const Sample& sample, const Case& c) {
  if (!sample.ran()) return INFINITY;
  double farthest = 0;
  for (const auto& [name, right] : sampler.right_values(sample, c)) {
    if (c.operand(name).role != Role::output) continue;
    farthest = std::max(farthest, distance(sample.outputs.values.at(name), right.value));
  }
  return farthest;
}

// A case that a kernel may have computed in place of the one that it was given.
struct Reading {
  Case c;
  double distance = INFINITY;
};

// Tries the operator's other causal masks and scales, and both at once.
Reading nearest_reading(const Sampler& sampler, const Sample& sample) {
  std::vector<Case> cases{sample.c};
  for (const char* key : {"causal", "scale"}) {
    if (!has_option(sample.c, key)) continue;
    for (const Case& c : std::vector(cases)) {
      for (const Mistake& mistake : sampler.kernel.op->mistakes(c)) {
        if (mistake.instead.text(key) != c.text(key)) cases.push_back(mistake.instead);
      }
    }
  }
  Reading nearest{sample.c, distance_to(sampler, sample, sample.c)};
  const double as_given = nearest.distance;
  for (const Case& c : std::span(cases).subspan(1)) {
    const double d = distance_to(sampler, sample, c);
    if (d < nearest.distance && shows_convention(d, as_given)) nearest = {c, d};
  }
  return nearest;
}

// A kernel under some declarations, and how near that brings it to the right values.
struct Attempt {
  Kernel kernel;
  std::optional<Case> plain;
  std::string status;  // of the plain case
  Reading reading;

  [[nodiscard]] bool resembles() const { return shows_convention(reading.distance, INFINITY); }
};

class Learner {
 public:
  Learner(const KernelRequest& request, const Where& where) : request_(request), where_(where) {}

  std::optional<Case> run(Kernel& kernel, std::string* refusal) {
    Attempt best = find_layouts(attempt(kernel, refusal));
    kernel = best.kernel;
    if (!kernel.is_function || best.status != "ok" || !best.plain) return best.plain;
    const Sampler sampler = sampler_of(kernel);
    const Case& plain = *best.plain;
    Words learned = kernel.learned;
    Words fixed;
    if (const auto scale = default_scale(sampler, plain, best.reading.c)) {
      learned.push_back("default_scale=" + *scale);
    }
    if (const auto causal = causal_alignment(sampler, plain, best.reading.c)) {
      (contains(kernel.parameters, "causal") ? learned : fixed).push_back("causal=" + *causal);
    }
    if (const auto transposed = transposed_state(sampler, plain)) {
      fixed.push_back("transposed_state=" + *transposed);
    }
    if (!fixed.empty()) learned.push_back("fixed=" + join(fixed, ","));
    if (learned == kernel.learned) return best.plain;
    kernel = redeclared(kernel, request_, learned);
    return find_plain_case(kernel, *kernel.spare, request_.timeout, where_, refusal);
  }

 private:
  [[nodiscard]] Sampler sampler_of(const Kernel& kernel) const {
    return {kernel, *kernel.spare, {.timeout = request_.timeout, .threads = request_.threads}};
  }

  [[nodiscard]] Attempt attempt(Kernel kernel, std::string* refusal = nullptr) const {
    const spdlog::stopwatch watch;
    Attempt tried{.plain =
                      find_plain_case(kernel, *kernel.spare, request_.timeout, where_, refusal)};
    // A second call would cost a second timeout.
    if (!kernel.suspects.empty() && !kernel.compiles &&
        watch.elapsed().count() > request_.timeout) {
      tried.status = "hang";
    } else if (tried.plain) {
      const Sample sample = sampler_of(kernel).take(*tried.plain);
      tried.status = sample.status;
      tried.reading = nearest_reading(sampler_of(kernel), sample);
    }
    spdlog::debug("learning: {:.3g} from the right values with [{}]", tried.reading.distance,
                  join(kernel.learned, " "));
    tried.kernel = std::move(kernel);
    return tried;
  }

  // The other usual layouts, of which no two show the kernel its output alike.
  static Words layouts_beside(const Kernel& kernel, bool of_inputs) {
    const Case c{.signature = &kernel.op->signature};
    const Operand& output = *std::ranges::find(c.signature->operands, Role::output, &Operand::role);
    const bool has_heads = c.axes(output).find('h') != std::string::npos;
    Words layouts = other_layouts(kernel);
    if (!has_heads) layouts.emplace_back("bhdt");  // as in Mamba's scan
    std::set<std::string> seen{shown_order(c, output, kernel.layout)};
    std::erase_if(layouts,
                  [&](const auto& x) { return !seen.insert(shown_order(c, output, x)).second; });
    if (!kernel.is_function || !has_heads) return layouts;
    if (of_inputs) layouts.insert(layouts.end(), {"thd", "htd"});
    layouts.emplace_back("bt(hd)");
    // A kernel that decodes from a paged cache may have no axis for its one query.
    if (of_inputs && contains(kernel.options, "page")) layouts.emplace_back("bhd");
    return layouts;
  }

  [[nodiscard]] Attempt find_layouts(const Attempt& own) const {
    const Kernel& kernel = own.kernel;
    if (own.resembles() || own.status == "hang") return own;
    std::deque<Words> queue;  // of declarations to try
    const auto add_output_layouts = [&](const Attempt& tried) {
      // An output of another shape is an error.
      if (tried.status != "error" || !kernel.is_function) return;
      if (contains(kernel.declared, "output_layout")) return;
      for (const auto& x : layouts_beside(tried.kernel, /*of_inputs=*/false))
        queue.emplace_back(tried.kernel.learned).push_back("output_layout=" + x);
    };
    if (!contains(kernel.declared, "layout")) {
      for (const auto& x : layouts_beside(kernel, /*of_inputs=*/true))
        queue.push_back({"layout=" + x});
    }
    add_output_layouts(own);
    Attempt best = own;
    for (; !queue.empty() && !best.resembles(); queue.pop_front()) {
      Attempt tried = attempt(redeclared(kernel, request_, queue.front()));
      if (!queue.front().back().starts_with("output_layout")) add_output_layouts(tried);
      if (is_better(tried, own) && tried.reading.distance < best.reading.distance)
        best = std::move(tried);
    }
    return best;
  }

  // A kernel with a fault is near the right values in no layout. It is still best checked in the
  // only one in which its values are nearer to them than zeros are.
  static bool is_better(const Attempt& other, const Attempt& own) {
    constexpr double kNearerThanZeros = 0.9;
    return shows_convention(other.reading.distance, own.reading.distance) ||
           (other.reading.distance < kNearerThanZeros && own.reading.distance >= 1);
  }

  // What it computes for that case, with two seeds. Nothing, if they disagree or it is unclear.
  static std::optional<std::string> value_in(const Sampler& sampler, const Case& c,
                                             const std::string& key) {
    std::set<std::string> values;
    for (const int64_t seed : {1, 2}) {
      const Reading reading = nearest_reading(sampler, sampler.take(c.with("seed", seed)));
      if (!shows_convention(reading.distance, INFINITY)) return std::nullopt;
      values.insert(reading.c.text(key));
    }
    return values.size() == 1 ? std::optional(*values.begin()) : std::nullopt;
  }

  static std::optional<std::string> default_scale(const Sampler& sampler, const Case& plain,
                                                  const Case& read) {
    if (!has_option(plain, "scale") || plain.text("scale") != "default" ||
        read.text("scale") == "default" || contains(sampler.kernel.declared, "default_scale")) {
      return std::nullopt;
    }
    // To ignore the scale that it is given is no convention.
    const Case told = plain.with("scale", "0.3");
    if (sampler.is_open(told) && value_in(sampler, told, "scale") != told.text("scale"))
      return std::nullopt;
    const auto scale = value_in(sampler, plain, "scale");
    return scale == read.text("scale") ? scale : std::nullopt;
  }

  // What True means or, for a function that is not told, the mask that it always applies.
  static std::optional<std::string> causal_alignment(const Sampler& sampler, const Case& plain,
                                                     const Case& read) {
    const Kernel& kernel = sampler.kernel;
    if (!has_option(plain, "causal")) return std::nullopt;
    const bool told = contains(kernel.parameters, "causal");
    if (contains(kernel.declared, told ? "causal" : "fixed")) return std::nullopt;
    if (!told && read.text("causal") == plain.text("causal")) return std::nullopt;
    Case c = plain;
    if (told) c = as_taken(kernel, c.with("tk", c.text("tq")).with("causal", "bottom_right"));
    // The alignments differ only for unequal lengths.
    const int64_t keys = std::max(2 * plain.integer("tq"), plain.integer("tk"));
    const Case unequal = c.with("tk", keys);
    auto causal = sampler.is_open(unequal) ? value_in(sampler, unequal, "causal") : std::nullopt;
    if (!causal && !told) causal = value_in(sampler, plain, "causal");
    // To ignore True is no convention.
    return causal == "none" || causal == c.text("causal") ? std::nullopt : causal;
  }

  // For a function that is not told, the same call is made with the states shown the other way.
  static std::optional<std::string> transposed_state(const Sampler& sampler, const Case& plain) {
    const std::string key = "transposed_state";
    const Kernel& kernel = sampler.kernel;
    if (!has_option(plain, key) || contains(kernel.parameters, key) ||
        contains(kernel.declared, "fixed")) {
      return std::nullopt;
    }
    Kernel unlimited = kernel;
    unlimited.domain = unlimited.lacks = unlimited.expressible = {};
    const Sampler any{unlimited, sampler.pool, sampler.execution};
    const auto flipped = [&](const Case& c) {
      return c.with(key, c.text(key) == "yes" ? "no" : "yes");
    };
    const auto distance_in = [&](const Case& c) {
      const Sample sample = any.take(c);
      return sample.ran() ? nearest_reading(any, sample).distance : INFINITY;
    };
    const Case given = plain.with("initial_state", "given");
    for (Case c : {given.with("final_state", "yes"), plain.with("final_state", "yes"), given}) {
      if (!sampler.is_open(c)) c = flipped(c);
      if (!sampler.is_open(c)) continue;
      const double own = distance_in(c);
      const double other = distance_in(flipped(c));
      if (std::isinf(own) && std::isinf(other)) continue;
      const Case again = c.with("seed", 1);
      const bool shown = shows_convention(other, own) &&
                         shows_convention(distance_in(flipped(again)), distance_in(again));
      return shown ? std::optional(flipped(c).text(key)) : std::nullopt;
    }
    return std::nullopt;
  }

  const KernelRequest& request_;
  const Where& where_;
};

}  // namespace

bool has_undeclared(const Kernel& kernel) {
  const auto is_declared = [&](const char* key) { return contains(kernel.declared, key); };
  return kernel.is_function ||
         !std::ranges::all_of(std::array{"layout", "lse_base", "profile"}, is_declared);
}

std::optional<Case> learn_conventions(Kernel& kernel, const KernelRequest& request,
                                      const Where& where, std::string* refusal) {
  return Learner(request, where).run(kernel, refusal);
}

}  // namespace attncheck::inline runner
