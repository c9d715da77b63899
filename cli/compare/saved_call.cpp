// Fills in a case from what the user says, what the file says of itself, and its tensors.
#include "cli/compare/saved_call.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "cli/compare/appended.hpp"
#include "cli/compare/optional_tensors.hpp"
#include "cli/compare/options.hpp"
#include "cli/compare/other_entries.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/inputs.hpp"
#include "fixtures/quantised.hpp"
#include "fixtures/text.hpp"
#include "runner/runner.hpp"

namespace attncheck {
namespace {

using Metadata = std::map<std::string, std::string>;

constexpr int64_t kLongestOption = 2;  // in elements: the two sides of a window

// The operator that knows the most names, among those whose inputs are all there if any are. q, k
// and v alone are softmax attention.
const Operator& guess_operator(const std::vector<FileTensor>& tensors) {
  std::map<std::pair<bool, size_t>, std::vector<std::string>> by_score;
  for (const Operator* op : operators()) {
    const auto known = name_tensors(op->signature, tensors).operands;
    const bool complete = std::ranges::none_of(op->signature.operands, [&](const Operand& x) {
      return x.is_input() && !x.is_backward() && x.needs.empty() && !known.contains(x.name);
    });
    by_score[{complete, known.size()}].push_back(op->signature.name);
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

// Takes out of the files what attncheck itself put into a dump, and returns its metadata.
Metadata take_own_entries(OpenFiles& files) {
  Metadata own;
  if (!contains(names_of(files.values), kDumpFormatKey)) return own;
  std::erase_if(files.values, [&](const SavedValue& x) {
    if (!contains({kDumpFormatKey, kDumpSealKey, "case", "layout", "profile"}, x.name))
      return false;
    own.emplace(x.name, x.text);
    return true;
  });
  if (parse_integer(own.at(kDumpFormatKey)) != kDumpFormat) {
    throw UsageError("the file was written by a later release of attncheck");
  }
  std::erase_if(files.tensors, [](const FileTensor& x) {
    return x.name.ends_with(".want") || x.name.ends_with(".bound");
  });
  return own;
}

// Whether it only says which dtype the first tensor has. Others, such as a bias, may differ.
bool repeats_the_dtype(const SavedValue& value, const Signature& signature,
                       const NamedTensors& named) {
  const auto first = named.operands.find(signature.operands[0].name);
  if (last_word(value.name) != "dtype" || first == named.operands.end()) return false;
  try {
    return info(parse_dtype(value.text)).name == first->second.type;
  } catch (const UsageError&) {
    return false;
  }
}

// Reads the options among the values and the smallest tensors. Returns all other entries that are
// no operands; a larger tensor has no text.
std::vector<SavedValue> read_options(const OpenFiles& files, const Signature& signature,
                                     NamedTensors& named, OptionReader& reader) {
  auto entries = files.values;
  for (const FileTensor& tensor : files.tensors) {
    if (!std::ranges::binary_search(named.unknown, tensor.name)) continue;
    const bool small =
        tensor.shape.empty() || (tensor.shape.size() == 1 && tensor.shape[0] <= kLongestOption);
    entries.push_back({tensor.name, small ? elements_as_text(tensor) : ""});
  }
  std::erase_if(entries, [&](const SavedValue& x) {
    if (x.text.empty() || changes_no_result(x.name)) return false;
    if (contains(names_of(signature.dimensions), x.name)) return false;  // d, and not Mamba's D
    const bool read =
        is_none(x.text) || repeats_the_dtype(x, signature, named) || reader.read_saved(x);
    if (read) std::erase(named.unknown, x.name);
    return read;
  });
  return entries;
}

// The text of --layout, or else what the files say.
std::string asked_layout(const FileArguments& arguments, const Metadata& own,
                         const std::vector<SavedValue>& others) {
  if (!arguments.layouts.empty()) return join(arguments.layouts, ",");
  if (own.contains("layout")) return own.at("layout");
  const auto saved =
      std::ranges::find(others, "layout", [](const auto& x) { return last_word(x.name); });
  return saved == others.end() ? "" : as_order(saved->text);
}

void require_inputs(const Case& given, const NamedTensors& named) {
  const auto& unknown = named.unknown;
  // As numpy.savez and torch.save number what they are given without names.
  if (named.operands.empty() && (contains(unknown, "arr_0") || contains(unknown, "0"))) {
    throw UsageError(fmt::format(
        "the tensors were saved by position, without names ({}): save them by name, as in "
        "numpy.savez(file, q=q, k=k, v=v, o=o), or name each, as in --use q={}",
        some_names(unknown), contains(unknown, "0") ? "0" : "arr_0"));
  }
  for (const Operand& operand : given.signature->operands) {
    // A second upstream gradient that is left out is 0.
    if (!operand.is_input() || operand.is_backward() || !given.has(operand) ||
        operand.role == Role::index || named.operands.contains(operand.name)) {
      continue;
    }
    const std::string option = operand.needs.empty() ? "" : split(operand.needs[0], "=")[0];
    throw UsageError(fmt::format(
        "{0}{1} needs the input {2}, and no tensor has that name{3}; --use {2}=ENTRY names an "
        "entry of a file, and {2}=FILE a file's one tensor",
        given.signature->name,
        option.empty() ? "" : fmt::format(" with {}={}", option, given.text(option)), operand.name,
        unknown.empty() ? "" : " (not recognised: " + some_names(unknown) + ")"));
  }
}

// Whether --case itself leaves the tensor out, as grad=none does a gradient.
bool is_switched_off(const Case& told, const Operand& operand) {
  return (operand.is_backward() && told.keys.contains("grad")) ||
         std::ranges::any_of(operand.needs, [&](const auto& x) { return told.keys.contains(x); });
}

// Gradients are checked if, and only if, the upstream gradient is there.
void settle_gradients(Case& c, const NamedTensors& named) {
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
DType dtype_of(const Case& given, const Operand& operand, const FileTensor& tensor) {
  if (operand.dtype == "bool") {
    const bool holds_numbers =
        tensor.is_float() || contains({"bool", "bits8", "int32", "int64"}, tensor.type);
    if (holds_numbers) return DType::boolean;
    throw UsageError(fmt::format("{} is of type {}, and must be bool", tensor.name, tensor.type));
  }
  if (operand.dtype == "int32") {
    if (tensor.type == "int32" || tensor.type == "int64") return DType::int32;
    throw UsageError(fmt::format("{} is of type {}, and must be int32", tensor.name, tensor.type));
  }
  if ((operand.cache || !operand.in_fp8.empty()) && tensor.type == "fp8") return DType::fp8;
  if (operand.cache && tensor.type == "bits8") {
    if (given.dtype(operand) == DType::fp8) return DType::fp8;
    throw UsageError(fmt::format(
        "{} holds single bytes, and the file does not say of which format: if it is fp8 "
        "(float8_e4m3fn), add {}.dtype=fp8 to --case; save any other format dequantised",
        tensor.name, operand.name));
  }
  const bool carried = tensor.type == "fp64" || tensor.type == "bits16";
  const bool plain = contains(dtype_names(), tensor.type);
  if (!carried && !plain) {
    throw UsageError(fmt::format("{} is of type {}, and only fp32, fp16 and bf16 can be judged{}",
                                 tensor.name,
                                 tensor.type == "bits8" ? "fp8 or an 8-bit integer" : tensor.type,
                                 tensor.type.find('8') == std::string::npos
                                     ? ""
                                     : "; only K and V of softmax attention may be fp8 (e4m3fn)"));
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

void refuse_unused(const Case& given, const std::vector<std::string>& names) {
  if (names.empty()) return;
  std::vector<std::string> used;
  for (const Operand* operand : given.operands()) used.push_back(operand->name);
  throw UsageError(
      fmt::format("{} has no use for {}; with these options and grad={}, its tensors are {}",
                  given.signature->name, join(names, ", "), given.text("grad"), join(used, ", ")));
}

// A case line cuts lengths to their dimension, but a file's must fit.
void require_consistent(const Case& c, const NamedTensors& named) {
  if (const auto cause = inconsistency(c); !cause.empty()) throw UsageError(cause);
  for (const auto& [dimension, suffix] : c.signature->ragged) {
    if (!named.operands.contains("seqused" + suffix) &&
        !named.operands.contains("cu_seqlens" + suffix) && !has_page_table(named))
      continue;
    for (const auto& length : split(c.text("lengths" + suffix), "/")) {
      if (parse_integer(length).value_or(0) <= c.integer(dimension)) continue;
      throw UsageError(fmt::format("a sequence has {} tokens, and {} is {}", length, dimension,
                                   c.text(dimension)));
    }
  }
  require_queries_among_keys(c, named);
}

}  // namespace

SavedCall::SavedCall(const FileArguments& arguments, const std::string& op,
                     const std::string& asked_profile) {
  if (arguments.files.empty()) throw UsageError("give a .safetensors, .npy, .npz or .pt file");
  for (const auto& word : arguments.files) files.add(word);
  Metadata metadata = take_own_entries(files);
  is_own_dump = !metadata.empty();
  unused = select_entries(files, arguments.uses, arguments.ignored);
  if (metadata.contains("profile")) profile = metadata.at("profile");
  if (!asked_profile.empty()) profile = asked_profile;
  parse_profile(profile);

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
  const Signature& signature =
      (name.empty() ? guess_operator(files.tensors) : find_operator(name)).signature;
  given.signature = &signature;
  OptionReader reader(given);
  reader.read_words(told);
  const Case as_told = given;
  Case as_recorded{.signature = &signature};
  OptionReader(as_recorded).read_words(recorded);
  given.keys.merge(as_recorded.keys);

  named = name_tensors(signature, files.tensors);
  const auto others = read_options(files, signature, named, reader);
  options = reader.saved;
  adopt_optional(given, named);
  settle_gradients(given, named);
  require_inputs(given, named);
  bool has_gradient = false;
  for (const Operand& operand : signature.operands) {
    if (!named.operands.contains(operand.name) || operand.role == Role::index) continue;
    if (given.has(operand)) {
      dtype_of(given, operand, named.operands.at(operand.name));
      has_gradient |= operand.role == Role::gradient;
      continue;
    }
    const std::string left_out = named.operands.extract(operand.name).mapped().name;
    named.unknown.push_back(left_out);
    unused.push_back(left_out);
    if (!is_switched_off(as_told, operand)) unread.push_back(left_out);
  }
  has_idle_upstream = given.has_backward() && !has_gradient;
  if (arguments.strict) refuse_unused(given, named.unknown);
  layout = choose_layout(named, given, asked_layout(arguments, metadata, others));
  reader.require_same_meaning(layout.c);
  for (const SavedValue& x : others) {
    if (repeats_the_shapes(x, layout)) continue;
    unused.push_back(x.name);
    if (!changes_no_result(x.name) || may_be_a_result(files, x.name)) unread.push_back(x.name);
  }
  std::ranges::sort(unread);
  std::ranges::sort(unused);
  if (arguments.strict) refuse_unused(given, unread);
}

Dump SavedCall::load(const Layout& as) const {
  Dump dump{.c = as.c};
  Case& c = dump.c;
  std::map<const Operand*, DType> dtypes;  // in the order of the signature
  for (const Operand& operand : c.signature->operands) {
    if (!named.operands.contains(operand.name) || operand.role == Role::index) continue;
    const FileTensor& tensor = named.operands.at(operand.name);
    const DType dtype = dtypes[&operand] = dtype_of(given, operand, tensor);
    if (is_real(dtype)) c.keys.emplace("dtype", info(dtype).name);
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
  const auto as_saved = [&](const Operand& x) {
    return attncheck::load(named.operands.at(x.name), as.orders.at(x.name), c.axes(x),
                           dtypes.at(&x));
  };
  // attncheck's own dumps have no index tensors, and zeros in an output's unused slots.
  const bool shows_unused_slots =
      !is_own_dump || std::ranges::any_of(c.signature->operands, [&](const Operand& x) {
        return x.role == Role::index && named.operands.contains(x.name);
      });
  for (const auto& [operand, dtype] : dtypes) {
    const FileTensor& tensor = named.operands.at(operand->name);
    Array array = as_padded(c, named, *operand, as_saved(*operand));
    if (operand->cache && !operand->updates.empty() && shows_unused_slots) {
      const Array before = as_saved(c.operand(operand->updates));
      if (auto stray = find_stray_write(c, named, *operand, before, as_saved(*operand)))
        dump.stray_writes.push_back(std::move(*stray));
    }
    if (dtype == DType::boolean && !is_boolean(array)) {
      throw UsageError(
          fmt::format("{} is a mask, but holds values other than 0 and 1", tensor.name));
    }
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
  if (auto cause = operator_of(c).impossibility(c, dump.inputs); !cause.empty())
    throw UsageError(cause);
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

bool zero_unsampled_rows(Array& array, int64_t sample) {
  bool changed = false;
  for (int64_t i = 0; i < array.size(); ++i) {
    if (is_sampled(unflatten(array.shape, i)[1], array.shape[1], sample)) continue;
    changed |= std::exchange(array.values[i], 0) != 0;
  }
  return changed;
}

bool zero_unsampled(const Case& c, Arrays& inputs) {
  const int64_t sample = c.integer("sample");
  bool changed = false;
  for (auto& [name, array] : inputs) {
    const Operand& operand = c.operand(name);
    if (sample == 1 || operand.role != Role::upstream || !c.axes(operand).starts_with("bt"))
      continue;
    changed |= zero_unsampled_rows(array, sample);
  }
  return changed;
}

}  // namespace attncheck
