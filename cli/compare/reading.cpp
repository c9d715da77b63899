// Fills in a case from what the user says, what the file says of itself, and its tensors.
#include "cli/compare/reading.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "cli/compare/optional.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/inputs.hpp"
#include "fixtures/quantised.hpp"
#include "fixtures/text.hpp"
#include "properties/runner.hpp"

namespace attncheck {
namespace {

// The operator whose inputs are all there, and which knows the most names. q, k and v alone are
// softmax attention.
const Operator& guess_operator(const std::vector<Stored>& tensors) {
  std::map<int64_t, std::vector<std::string>> by_score;
  for (const Operator* op : operators()) {
    const auto known = name_tensors(op->signature, tensors).operands;
    const auto missing = std::ranges::count_if(op->signature.operands, [&](const Operand& x) {
      return x.is_input() && !x.is_backward() && x.needs.empty() && !known.contains(x.name);
    });
    by_score[std::ssize(known) - missing].push_back(op->signature.name);
  }
  const auto& best = by_score.rbegin()->second;
  if (best.size() > 1 && best[0] != operators()[0]->signature.name)
    throw UsageError("name the operator: --op " + join(best, " or --op "));
  return find_operator(best[0]);
}

// Takes the operator's name off the front of the words, if it is there.
void take_operator(std::vector<std::string>& words, std::string& op) {
  if (words.empty() || words[0].find('=') != std::string::npos) return;
  find_operator(words[0]);
  if (!op.empty() && op != words[0]) {
    throw UsageError(fmt::format("the operator is given as both {} and {}", op, words[0]));
  }
  op = words[0];
  words.erase(words.begin());
}

// Takes the keys of `words` that the case does not have yet.
void add_keys(Case& c, const std::vector<std::string>& words) {
  Case added{.signature = c.signature};
  for (const auto& word : words) {
    const auto parts = split(word, "=");
    if (parts.size() != 2)
      throw UsageError(fmt::format("'{:.80}' is not of the form key=value", word));
    if (!added.keys.emplace(parts[0], canonical_value(*c.signature, parts[0], parts[1])).second) {
      throw UsageError(parts[0] + " is given twice");
    }
  }
  c.keys.merge(added.keys);
}

void require_inputs(const Case& given, const Named& named) {
  for (const Operand& operand : given.signature->operands) {
    // A second upstream gradient that is left out is 0.
    if (!operand.is_input() || operand.is_backward() || !given.has(operand) ||
        operand.role == Role::index || named.operands.contains(operand.name)) {
      continue;
    }
    throw UsageError(fmt::format(
        "{} needs the input {}, and no tensor has that name{}; {}=FILE names a file's one tensor",
        given.signature->name, operand.name,
        named.unknown.empty()
            ? ""
            : fmt::format(" (not recognised: {:.300})", join(named.unknown, ", ")),
        operand.name));
  }
}

// Gradients are checked if, and only if, the upstream gradient is there.
void settle_gradients(Case& c, const Named& named) {
  const auto& operands = c.signature->operands;
  const auto present = [&](const Operand& x) { return named.operands.contains(x.name); };
  const auto upstream = std::ranges::find(operands, Role::upstream, &Operand::role);
  if (upstream == operands.end() || present(*upstream) || !c.has_backward()) return;
  for (const Operand& operand : operands) {
    if (operand.role != Role::gradient || !present(operand)) continue;
    throw UsageError(fmt::format(
        "{} cannot be judged without the upstream gradient {}: save that too, or give grad=none",
        named.operands.at(operand.name).name, upstream->name));
  }
  c.keys["grad"] = "none";
}

// The dtype that the kernel saw: the file's, unless the case says that the file only carries it.
DType dtype_of(const Case& given, const Operand& operand, const Stored& tensor) {
  if (operand.dtype == "bool") {
    if (tensor.type == "bool") return DType::boolean;
    throw UsageError(fmt::format("{} is of type {}, and must be bool", tensor.name, tensor.type));
  }
  if (operand.cache && tensor.type == "fp8") return DType::fp8;
  const bool carried = tensor.type == "fp64" || tensor.type == "bits16";
  const bool plain = contains(names_of(kDTypes), tensor.type);
  if (!carried && !plain) {
    throw UsageError(fmt::format("{} is of type {}, and only fp32, fp16 and bf16 can be judged",
                                 tensor.name, tensor.type));
  }
  const auto says = [&](const std::string& key) { return given.keys.contains(key); };
  const bool told = (says("dtype") && operand.dtype.empty()) || says(operand.name + ".dtype") ||
                    says(operand.of + ".dtype");
  if (plain && (!told || operand.role == Role::statistic)) return parse_dtype(tensor.type);
  if ((told || says("dtype")) &&
      (tensor.type != "bits16" || info(given.dtype(operand)).bytes == 2)) {
    return given.dtype(operand);
  }
  throw UsageError(fmt::format(
      "{} holds {}, and only fp32, fp16 and bf16 can be judged: if it only carries such values, "
      "name their dtype, as in dtype=bf16",
      tensor.name, tensor.type == "fp64" ? "fp64" : "16-bit integers"));
}

// A case line cuts lengths to their dimension, but a file's must fit.
void require_consistent(const Case& c, const Named& named) {
  if (const auto cause = inconsistency(c); !cause.empty()) throw UsageError(cause);
  for (const auto& [dimension, suffix] : c.signature->ragged) {
    if (!named.operands.contains("seqused" + suffix) &&
        !named.operands.contains("cu_seqlens" + suffix))
      continue;
    for (const auto& length : split(c.text("lengths" + suffix), "/")) {
      if (parse_integer(length).value_or(0) <= c.integer(dimension)) continue;
      throw UsageError(fmt::format("a sequence has {} tokens, and {} is {}", length, dimension,
                                   c.text(dimension)));
    }
  }
}

}  // namespace

std::vector<Flag> FileArguments::flags() {
  return {
      {"file", &files, ".safetensors, .npy, .npz or .pt; NAME=FILE names a file's one tensor"},
      {"--case", &case_words, "What the files do not say, as in 'causal=bottom_right scale=0.1'"},
      {"--layout", &layouts, "The order of the axes, as in bhtd; lse=bht for one tensor"},
      {"--strict", &strict, "Refuse a tensor that would not be used"}};
}

Reading::Reading(const FileArguments& arguments, const std::string& op) {
  if (arguments.files.empty()) throw UsageError("give a .safetensors, .npy, .npz or .pt file");
  for (const auto& word : arguments.files) files.add(word);
  auto& [tensors, metadata] = files.contents;
  if (!metadata.contains(kDumpFormatKey)) {
    metadata.clear();
  } else if (parse_integer(metadata.at(kDumpFormatKey)) != kDumpFormat) {
    throw UsageError("the file was written by a later release of attncheck");
  } else {
    std::erase_if(tensors, [](const Stored& x) {
      return x.name.ends_with(".want") || x.name.ends_with(".bound");
    });
  }
  if (metadata.contains("profile")) profile = metadata.at("profile");

  std::string name = op;
  auto told = split(arguments.case_words);
  auto recorded = split(metadata["case"]);
  take_operator(told, name);
  take_operator(recorded, name);
  // The tensors themselves say that, and a kernel may have chosen its outputs' dtypes.
  std::erase_if(recorded, [](const auto& word) {
    return word.find("dtype=") != std::string::npos && word.find("dtype=q") == std::string::npos &&
           !word.ends_with("=fp8");
  });
  given.signature = &(name.empty() ? guess_operator(tensors) : find_operator(name)).signature;
  add_keys(given, told);
  add_keys(given, recorded);

  named = name_tensors(*given.signature, tensors);
  adopt_optional(given, named);
  settle_gradients(given, named);
  require_inputs(given, named);
  for (const Operand& operand : given.signature->operands) {
    if (!named.operands.contains(operand.name)) continue;
    if (operand.role == Role::index) continue;
    if (given.has(operand)) {
      dtype_of(given, operand, named.operands.at(operand.name));
    } else {
      named.unknown.push_back(named.operands.extract(operand.name).mapped().name);
    }
  }
  if (arguments.strict && !named.unknown.empty()) {
    std::vector<std::string> used;
    for (const Operand* operand : given.operands()) used.push_back(operand->name);
    throw UsageError(fmt::format(
        "{} has no use for {}; with these options and grad={}, its tensors are {}",
        given.signature->name, join(named.unknown, ", "), given.text("grad"), join(used, ", ")));
  }
  layout = choose_layout(
      named, given, arguments.layouts.empty() ? metadata["layout"] : join(arguments.layouts, ","));
}

Dump Reading::load(const Layout& as) const {
  Dump dump{.c = as.c};
  Case& c = dump.c;
  std::map<const Operand*, DType> dtypes;  // in the order of the signature
  for (const Operand& operand : c.signature->operands) {
    if (!named.operands.contains(operand.name) || operand.role == Role::index) continue;
    const Stored& tensor = named.operands.at(operand.name);
    const DType dtype = dtypes[&operand] = dtype_of(given, operand, tensor);
    if (dtypes.size() == 1) c.keys.emplace("dtype", info(dtype).name);
    if (operand.role != Role::statistic && dtype != DType::boolean) {
      c.keys[operand.name + ".dtype"] = info(dtype).name;
    }
  }
  c = simplified(c);
  require_consistent(c, named);
  require_memory(c);
  for (const Operand* operand : c.operands()) {
    if (operand->role == Role::upstream) dump.inputs[operand->name] = Array(c.shape(*operand));
  }
  for (const auto& [operand, dtype] : dtypes) {
    const Stored& tensor = named.operands.at(operand->name);
    Array array =
        as_padded(c, named, *operand,
                  attncheck::load(tensor, as.orders.at(operand->name), c.axes(*operand), dtype));
    if (tensor.type != info(dtype).name && !is_representable(array, dtype)) {
      throw UsageError(fmt::format(
          "{} is stored as {} with values that {} does not have, so it never was {}{}", tensor.name,
          tensor.type, info(dtype).name, info(dtype).name,
          tensor.type == "fp64" ? ""
                                : fmt::format(": add {}.dtype={}", operand->name, tensor.type)));
    }
    (operand->is_input() ? dump.inputs : dump.outputs.values)[operand->name] = std::move(array);
    if (!operand->is_input()) dump.outputs.dtypes[operand->name] = dtype;
  }
  if (zero_unsampled(c, dump.inputs)) {
    throw UsageError(
        "with sample=N the upstream gradient must be 0 for the queries that are left out: add "
        "grad=none to judge the forward pass alone");
  }
  return dump;
}

bool is_representable(const Array& array, DType dtype) {
  auto rounded = array.values;
  round_row(dtype, rounded);
  return std::ranges::equal(array.values, rounded,
                            [](double x, double y) { return std::isnan(x) || x == y; });
}

Arrays forward_inputs(const Case& c, Arrays inputs) {
  std::erase_if(inputs, [&](const auto& entry) { return c.operand(entry.first).is_backward(); });
  return inputs;
}

bool zero_unsampled(const Case& c, Arrays& inputs) {
  const int64_t sample = c.integer("sample");
  bool changed = false;
  for (auto& [name, array] : inputs) {
    const Operand& operand = c.operand(name);
    if (sample == 1 || operand.role != Role::upstream || !c.axes(operand).starts_with("bt"))
      continue;
    for (int64_t i = 0; i < array.size(); ++i) {
      if (is_sampled(unflatten(array.shape, i)[1], array.shape[1], sample)) continue;
      changed |= std::exchange(array.values[i], 0) != 0;
    }
  }
  return changed;
}

}  // namespace attncheck
