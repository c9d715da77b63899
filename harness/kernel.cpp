// Finds a kernel by its name, and reads what its worker declares.
#include "harness/kernel.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <numbers>

#include "fixtures/errors.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"
#include "harness/formula.hpp"
#include "harness/python.hpp"
#include "harness/worker.hpp"
#include "kernels/bundled.hpp"

namespace attncheck::inline harness {

// The fields that a worker declares under their own names. One that it leaves out has its default.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Kernel, summary, device, device_name, versions,
                                                has_backward, guards_domain, declares_limits,
                                                declares_dtypes, sees_memory, allocates, compiles,
                                                max_workers, notes, is_function, may_lack_backward,
                                                parameters, declared, captures)

namespace {

using nlohmann::json;

// What a kernel of the C interface can leave undeclared. It is told everything else by name.
const std::vector<std::string> kLearnable{"layout", "lse_base", "profile"};

void read_conventions(const std::string& conventions, Kernel& kernel) {
  kernel.has_lse = true;
  for (const auto& word : split(conventions)) {
    if (word == "lse=none") {
      kernel.has_lse = false;
    } else if (word == "lse_base=2" || word == "lse_base=e") {
      kernel.lse_to_natural = word == "lse_base=2" ? std::numbers::ln2 : 1;
    } else if (word == "lse_empty=inf" || word == "lse_empty=-inf") {
      kernel.lse_empty = word == "lse_empty=inf" ? INFINITY : -INFINITY;
    } else {
      throw unknown_name(
          "convention", word,
          {"lse=none", "lse_base=2", "lse_base=e", "lse_empty=inf", "lse_empty=-inf"});
    }
  }
}

std::vector<std::string> promised_tensors(const std::string& names, const Signature& signature) {
  std::vector<std::string> known;
  for (const auto& operand : signature.operands) {
    if (!operand.is_input()) known.push_back(operand.name);
  }
  if (names == "all") return known;
  auto promised = split(names, " ,");
  for (const auto& name : promised) {
    if (!contains(known, name)) throw unknown_name("output or gradient", name, known);
  }
  return promised;
}

void read_options(const std::string& names, Kernel& kernel) {
  const Signature& signature = kernel.op->signature;
  kernel.options = split(names, " ,");
  if (const Formula* formula = formula_of(*kernel.op); formula && formula->like != nullptr)
    std::erase_if(kernel.options, [&](const auto& x) { return !contains(formula->options, x); });
  std::vector<std::string> known;
  std::string lacks;
  for (const Option& option : signature.options) {
    if (!option.opt_in) continue;
    known.push_back(option.name);
    if (!contains(kernel.options, option.name))
      lacks += " " + option.name + "=" + option.choices[0];
  }
  for (const Operand& operand : signature.operands) {
    for (const auto& dtype : operand.narrow) {
      if (!contains(known, dtype)) known.push_back(dtype);
      if (!contains(kernel.options, dtype)) lacks += " " + operand.name + ".dtype!=" + dtype;
    }
  }
  for (const auto& name : kernel.options) {
    if (!contains(known, name)) throw unknown_name("opt-in option", name, known);
  }
  kernel.lacks = parse_where(signature, lacks);
}

// A kernel of a built-in operator also serves a formula that is like that operator.
const Operator& operator_for(const std::string& declared, const std::string& wanted) {
  const Operator& own = find_operator(declared);
  const Formula* formula = wanted.empty() ? nullptr : formula_of(find_operator(wanted));
  return formula != nullptr && formula->like == &own ? *formula : own;
}

void adapt_to(const Formula& formula, Kernel& kernel) {
  kernel.flags.insert(kernel.flags.end(), {"--op", formula.source});
  // What its own options mean is for the formula to say, and leaves no convention to learn.
  if (formula.like == nullptr)
    kernel.declared.insert(kernel.declared.end(), {"causal", "fixed", "default_scale"});
  for (const Operand& x : formula.signature.operands) {
    if (x.role == Role::statistic && kernel.has_lse && !contains(formula.results, x.name))
      kernel.notes.push_back(x.name + ", which the formula does not return");
  }
}

void read_declaration(const json& declared, const std::string& wanted, Kernel& kernel) {
  const auto text = [&](const char* key, const std::string& fallback = "") {
    const std::string value = declared.value(key, "");
    return value.empty() ? fallback : value;
  };
  kernel.op = &operator_for(text("op"), wanted);
  const Signature& signature = kernel.op->signature;
  declared.get_to(kernel);
  kernel.profile = text("profile", kernel.profile);
  parse_profile(kernel.profile);
  kernel.domain = parse_where(signature, text("domain"));
  kernel.expressible = parse_where(signature, text("expressible"));
  read_options(text("options"), kernel);
  kernel.layout = canonical_value(signature, "layout", text("layout", kernel.layout));
  if (kernel.layout == "native") throw UsageError("its layout must order b, t, h and d");
  read_conventions(text("conventions"), kernel);
  kernel.deterministic = promised_tensors(text("deterministic"), signature);
  kernel.batch_invariant = promised_tensors(text("batch_invariant"), signature);
  kernel.given_outputs = promised_tensors(text("given_outputs"), signature);
  kernel.bit_equal = split(text("bit_equal"), " ,");
  for (const auto& name : kernel.bit_equal) {
    if (!contains(kernel.op->equivalent_names, name)) {
      throw unknown_name("change in bit_equal", name, kernel.op->equivalent_names);
    }
  }
}

bool is_plugin(const std::string& name) {
  return !name.starts_with("ggml:") &&
         (name.ends_with(".so") || name.find(".so:") != std::string::npos);
}

// Puts --declare into what a plugin said of itself, and lists the fields that are then not NULL.
void amend_plugin(json& declared, const std::vector<std::string>& declarations) {
  for (const auto& text : declarations) {
    const std::string key = text.substr(0, text.find('='));
    if (!contains(kLearnable, key)) throw unknown_name("declaration for a plugin", key, kLearnable);
    if (text.size() <= key.size() + 1)
      throw UsageError(fmt::format("--declare {}: give KEY=VALUE, as in layout=bhtd", text));
    if (key == "lse_base") {
      declared["conventions"] = declared.value("conventions", "") + " " + text;
    } else {
      declared[key] = text.substr(key.size() + 1);
    }
  }
  for (const auto& key : kLearnable) {
    if (!declared.value(key == "lse_base" ? "conventions" : key, "").empty())
      declared["declared"].push_back(key);
  }
}

}  // namespace

std::vector<Kernel> declared_kernels(const KernelRequest& request) {
  Kernel kernel{
      .name = request.name,
      .command = {request.executable, "worker", "--device", request.device, "--", request.name}};
  if (is_python(request.name)) {
    kernel.command = python_command(request);
  } else if (!request.declarations.empty() && !is_plugin(request.name)) {
    throw UsageError(
        fmt::format("--declare is for Python functions and plugins, and {} is none", kernel.name));
  }
  for (const auto& text : request.declarations) {
    kernel.flags.insert(kernel.flags.end(), {"--declare", text});
  }
  const auto pool = std::make_shared<WorkerPool>(kernel.command, 1);
  json declared = json::parse(pool->lease()->declaration());
  if (declared.contains("choices")) {
    std::vector<Kernel> all;
    for (const auto& choice : declared.at("choices")) {
      KernelRequest one = request;
      one.name += ":" + choice.get<std::string>();
      one.keep_worker &= all.empty();
      all.push_back(declared_kernels(one).at(0));
    }
    return all;
  }
  try {
    if (is_plugin(request.name)) amend_plugin(declared, request.declarations);
    read_declaration(declared, request.op, kernel);
    // Bundled kernels and adapters mean what they leave out.
    if (!kernel.is_function && !is_plugin(request.name)) kernel.declared = kLearnable;
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("in the declaration of {}: {}", kernel.name, error.what()));
  }
  if (const Formula* formula = formula_of(*kernel.op)) adapt_to(*formula, kernel);
  if (!request.profile.empty()) {
    parse_profile(request.profile);
    kernel.profile = request.profile;
    kernel.declared.emplace_back("profile");
    kernel.flags.insert(kernel.flags.end(), {"--profile", request.profile});
  }
  if (request.keep_worker || kernel.is_function) kernel.spare = pool;
  return {kernel};
}

std::vector<std::string> bundled_kernel_names() {
  std::vector<std::string> names;
  for (const attncheck_kernel* kernel : bundled_kernels()) {
    if (!contains(names, kernel->name)) names.emplace_back(kernel->name);
  }
  return names;
}

Case as_taken(const Kernel& kernel, const Case& c) {
  Case own = kernel.has_backward ? c : c.with("grad", "none");
  if (!c.keys.contains("causal") || kernel.takes(own)) return own;
  if (!contains({"top_left", "bottom_right"}, c.text("causal"))) return own;
  // With as many queries as keys, the two alignments of a causal mask are one.
  const auto sizes = names_of(c.signature->dimensions);
  if (!contains(sizes, "tq") || !contains(sizes, "tk")) return own;
  if (sequence_lengths(c, "tq") != sequence_lengths(c, "tk")) return own;
  const Case other =
      own.with("causal", c.text("causal") == "top_left" ? "bottom_right" : "top_left");
  const auto& choices = find_named(c.signature->options, "option", "causal").choices;
  return contains(choices, other.text("causal")) && kernel.takes(other) ? other : own;
}

const Operand* observed_operand(const Case& c) {
  const auto found = std::ranges::find_if(c.signature->operands, [&](const Operand& x) {
    return x.role == Role::observed && c.has(x);
  });
  return found == c.signature->operands.end() ? nullptr : &*found;
}

std::vector<std::string> other_layouts(const Kernel& kernel) {
  std::vector<std::string> layouts{"bthd", "bhtd", "tbhd"};
  std::erase(layouts, kernel.layout);
  return layouts;
}

}  // namespace attncheck::inline harness
