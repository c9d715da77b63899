// The runner's side of a formula: python/attncheck/_formula/worker.py is the other.
#include "harness/formula.hpp"

#include <fmt/core.h>

#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "fixtures/errors.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/signature_json.hpp"
#include "fixtures/text.hpp"
#include "harness/python.hpp"
#include "harness/shared_file.hpp"
#include "harness/worker.hpp"

namespace attncheck::inline harness {
namespace {

using nlohmann::json;

// In elements that the formula computes, each of which takes some 30 ns with its error.
constexpr double kLargestCost = 2.5e8;   // beyond it, a case would take gigabytes
constexpr double kOperationCost = 2500;  // of one call of PyTorch, as in a loop over tokens
constexpr double kMostOperations = 2e4;
// A built-in reference keeps its speed at any size, and the generator's largest budgets count on
// that. A formula holds whole matrices, so beyond this cost its work grows faster than the cost.
constexpr double kAffordableCost = 1.5e7;
constexpr double kMostPenalty = 128;
constexpr double kLongestCall = 600;  // seconds
constexpr int kMostWorkers = 16;      // each holds a case's matrices

// A factor times a power of each dimension.
struct CostTerm {
  double factor = 0;
  std::map<std::string, double> powers;
};

void from_json(const json& from, CostTerm& term) {
  from.at("factor").get_to(term.factor);
  from.at("powers").get_to(term.powers);
}

double sum_of(const std::vector<CostTerm>& terms, const Case& c) {
  std::map<std::string, double> sizes;
  for (const Dimension& x : c.signature->dimensions) sizes[x.name] = c.real(x.name);
  double sum = 0;
  for (const auto& [factor, powers] : terms) {
    double term = factor;
    for (const auto& [name, power] : powers) term *= std::pow(sizes.at(name), power);
    sum += term;
  }
  return sum;
}

json json_of(const Format& format) {
  return {{"digits", format.digits}, {"min_normal", format.min_normal}, {"max", format.max}};
}

// Any value passes, and the tensor is weak.
Expected unbounded(const Index& shape) {
  Expected x{.value = Array(shape),
             .sigma = Array(shape),
             .systematic = Array(shape, INFINITY),
             .may_overflow = true};
  x.coherence.assign(x.value.rows(), 1);
  return x;
}

// Sizes at which the worker first tries the formula, and measures its cost.
json trial_sizes(const Signature& declared) {
  // Constraints are parsed once for each name, and the trial may add one.
  Signature signature = declared;
  signature.name += " on trial";
  for (const int64_t tokens : {16, 64, 128, 256}) {
    for (const int64_t channels : {16, 32, 64, 128, 256}) {
      for (const int64_t batch : {2, 1}) {
        const std::map<Axis, int64_t> sizes{{Axis::batch, batch},
                                            {Axis::head, 2},
                                            {Axis::token, tokens},
                                            {Axis::channel, channels}};
        Case c{.signature = &signature};
        for (const Dimension& x : signature.dimensions) c = c.with(x.name, sizes.at(x.axis));
        // A size that a constraint names, as d=48 does.
        for (const Clause& x : constraints_of(signature)) {
          if (!x.holds(c) && x.modulus.empty() && contains({"=", "<=", ">="}, x.relation) &&
              contains(case_keys(signature), x.key))
            c = c.with(x.key, resolve(c, x.values[0]));
        }
        if (inconsistency(c).empty()) return c.keys;
      }
    }
  }
  throw UsageError(fmt::format("no small case of {} meets '{}', so its formula cannot be tried",
                               declared.name, declared.constraints));
}

// The formula is at fault, and not the kernel.
void require_ok(const Reply& reply, const std::string& place) {
  if (reply.status == "ok") return;
  if (reply.status == "internal")
    throw EnvironmentError(
        fmt::format("a fault of attncheck, not of {}:\n{}", place, reply.message));
  throw UsageError(fmt::format("{}: {}", place, reply.message));
}

struct StoredFormula : Formula {
  using Formula::Formula;

  [[nodiscard]] Expectations evaluate(const Case& /*c*/, const Arrays& /*inputs*/,
                                      const Numerics& /*numerics*/,
                                      int /*threads*/) const override {
    throw UsageError(signature.name + " is a formula: name its function, as in --op my.py:formula");
  }
};

class LoadedFormula : public Formula {
 public:
  LoadedFormula(const json& declared, const Operator* base, const std::string& name,
                std::unique_ptr<WorkerPool> pool)
      : Formula(declared.at("signature").get<Signature>(),
                base != nullptr ? base->equivalent_names : std::vector<std::string>()),
        pool_(std::move(pool)),
        elements_(declared.at("elements")),
        operations_(declared.at("operations")),
        has_scores_(declared.at("has_scores")),
        may_be_bias_(declared.at("may_be_bias")) {
    source = name;
    like = base;
    declared.at("options").get_to(options);
    declared.at("results").get_to(results);
  }

  [[nodiscard]] Expectations evaluate(const Case& c, const Arrays& inputs, const Numerics& numerics,
                                      int threads) const override {
    Expectations all;
    for (const Operand* x : c.operands()) {
      if (!x->is_input()) all[x->name] = unbounded(c.shape(*x));
    }
    if (cost(c) > kLargestCost || sum_of(operations_, c) > kMostOperations) return all;

    // The file holds the inputs, and then the value, sigma and systematic error of each result.
    json request = describe(c, numerics);
    int64_t size = 0;
    const auto reserve = [&](const char* group, const std::string& name, const Index& shape,
                             int64_t copies) {
      request[group][name] = {{"start", size}, {"shape", shape}};
      size += copies * element_count(shape);
    };
    for (const auto& [name, x] : inputs) reserve("inputs", name, x.shape, 1);
    for (const auto& [name, x] : all) reserve("results", name, x.value.shape, 3);
    if (may_be_bias_) reserve("results", "bias", with_bias(c).shape(c.operand("bias")), 1);
    const auto file = recycled_file(size * int64_t{sizeof(double)});
    const auto place = [&](const char* group, const std::string& name) {
      return reinterpret_cast<double*>(file->memory.data()) +
             request[group][name]["start"].get<int64_t>();
    };
    for (const auto& [name, x] : inputs) std::ranges::copy(x.values, place("inputs", name));

    const Reply reply = pool_->lease()->call(c.line(), request.dump(), file->file, kLongestCall);
    if (reply.status == "out_of_memory") return all;
    require_ok(reply, fmt::format("the formula {}, at '{}'", source, c.line()));
    const json said = json::parse(reply.json);
    if (said.contains("bias")) {
      const Case biased = with_bias(c);
      Arrays more = inputs;
      Array& bias = more["bias"] = Array(biased.shape(c.operand("bias")));
      std::copy_n(place("results", "bias"), bias.size(), bias.values.begin());
      return like->evaluate(biased, more, numerics, threads);
    }
    for (const auto& [name, about] : said.at("results").items()) {
      Expected& x = all.at(name);
      const double* next = place("results", name);
      for (Array* part : {&x.value, &x.sigma, &x.systematic}) {
        std::copy_n(next, part->size(), part->values.begin());
        next += part->size();
      }
      std::ranges::fill(x.coherence, about.at("coherence").get<float>());
      x.may_overflow = about.at("may_overflow");
    }
    return all;
  }

  [[nodiscard]] double number(const Case& c, const Option& option) const override {
    if (like != nullptr) return like->number(c, option);
    if (option.name != "scale" || c.text("scale") != "default") return Operator::number(c, option);
    const auto width = std::ranges::find(signature.dimensions, Axis::channel, &Dimension::axis);
    return 1 / std::sqrt(c.real(width->name));
  }

  [[nodiscard]] double work(const Case& c) const override {
    const double own = cost(c);
    return own * std::clamp(std::pow(own / kAffordableCost, 3), 1.0, kMostPenalty);
  }

 private:
  [[nodiscard]] double cost(const Case& c) const {
    return sum_of(elements_, c) + kOperationCost * sum_of(operations_, c);
  }

  // The case of softmax attention in which a bias stands for FlexAttention's functions.
  [[nodiscard]] Case with_bias(const Case& c) const {
    Case biased = c.with("bias", "full").with("bias_inf", "yes").with("bias.dtype", "fp32");
    biased.signature = &like->signature;
    return c.text("grad") == "all" ? biased.with("grad", "q+k+v") : biased;
  }

  [[nodiscard]] json describe(const Case& c, const Numerics& numerics) const {
    json request{{"bounds", numerics.bounds},  {"work", json_of(numerics.work)},
                 {"step", numerics.step},      {"has_scores", has_scores_},
                 {"roundings", json::array()}, {"options", json::object()}};
    for (const NamedRounding& rounding : named_roundings()) {
      if (numerics.*rounding.flag) request["roundings"].push_back(rounding.name);
    }
    for (const Option& option : signature.options) {
      request["options"][option.name] = {{"text", c.text(option.name)},
                                         {"number", number(c, option)}};
    }
    for (const Operand* x : c.operands()) {
      request["formats"][x->name] = json_of(info(c.dtype(*x)).format);
    }
    return request;
  }

  std::unique_ptr<WorkerPool> pool_;
  std::vector<CostTerm> elements_;
  std::vector<CostTerm> operations_;
  bool has_scores_;   // what the trial found, which the other workers need too
  bool may_be_bias_;  // it changes only the scores of softmax attention
};

// Cases point to a formula's signature until the process ends, which ends its workers too.
const Formula& keep(std::unique_ptr<Formula> formula) {
  add_operator(*formula);
  return *formula.release();
}

}  // namespace

const Formula* formula_of(const Operator& op) { return dynamic_cast<const Formula*>(&op); }

std::string load_operator(const std::string& text, const std::string& executable) {
  if (!is_python(text)) return text;
  auto pool = std::make_unique<WorkerPool>(formula_command(text, executable),
                                           std::min(available_threads(), kMostWorkers));
  auto worker = pool->lease();
  json declared = json::parse(worker->declaration());
  json request;
  try {
    request["trial"] = trial_sizes(declared.at("signature").get<Signature>());
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("the formula {}: {}", text, error.what()));
  }
  const Reply reply = worker->call("", request.dump(), Fd(), kLongestCall);
  require_ok(reply, "the formula " + text);
  declared.update(json::parse(reply.json));
  worker.reset();
  const std::string like = declared.at("like");
  const Operator* base = like.empty() ? nullptr : &find_operator(like);
  return keep(std::make_unique<LoadedFormula>(declared, base, text, std::move(pool)))
      .signature.name;
}

void add_stored_formula(const Signature& signature) {
  for (const Operator* op : operators()) {
    if (op->signature.name != signature.name) continue;
    if (json(op->signature) == json(signature)) return;
    throw UsageError("two formulas with different signatures are named " + signature.name);
  }
  keep(std::make_unique<StoredFormula>(signature));
}

}  // namespace attncheck::inline harness
