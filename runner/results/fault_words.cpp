// Puts a fault's symptom and trigger into words.
#include "runner/results/fault_words.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "fixtures/text.hpp"
#include "runner/diagnose/trigger.hpp"
#include "runner/results/traceback.hpp"

namespace attncheck::inline runner {
namespace {

using Words = std::vector<std::string>;

constexpr size_t kMessageLength = 100;  // the fault's details have the rest

// The conditions that have a name in the field. Each follows "with".
const std::map<std::string, std::string> kFeatures{
    {"b=0", "an empty batch"},
    {"b>=2", "more than one sequence"},
    {"h>=2", "more than one head"},
    {"hq>=2", "more than one head"},
    {"hkv>=2", "more than one KV head"},
    {"hkv!=hq", "GQA"},
    {"hv!=h", "more value heads than key heads"},
    {"t=0", "no tokens"},
    {"tq=0", "no queries"},
    {"tk=0", "no keys"},
    {"tq=1", "a single query"},
    {"tk>tq", "more keys than queries"},
    {"tk<tq", "more queries than keys"},
    {"causal!=none", "a causal mask"},
    {"causal=top_left", "a top-left causal mask"},
    {"causal=bottom_right", "a bottom-right causal mask"},
    {"scale<=0", "a scale of 0 or less"},
    {"scale!=default", "a scale other than the default"},
    {"window_left!=-1", "a window to the left"},
    {"window_right!=-1", "a window to the right"},
    {"softcap!=0", "a softcap"},
    {"alibi!=none", "ALiBi"},
    {"sinks!=no", "sinks"},
    {"mask!=none", "a mask tensor"},
    {"bias!=none", "a bias"},
    {"bias_inf!=no", "-inf in the bias"},
    {"dropout!=0", "dropout"},
    {"varlen!=none", "variable lengths"},
    {"varlen=packed", "packed sequences"},
    {"varlen=padded", "padded sequences"},
    {"unused!=data", "NaN in unused slots"},
    {"page!=0", "a paged cache"},
    {"splits!=0", "split KV"},
    {"initial_state!=none", "an initial state"},
    {"final_state!=no", "a final state"},
    {"pool!=no", "a pool of states"},
    {"pad_slot!=none", "padding sequences"},
    {"drafts!=no", "draft tokens"},
    {"empty!=none", "empty parts"},
    {"empty_rows!=no", "a row whose parts are all empty"},
    {"grad!=none", "gradients"},
    {"gain!=1", "inputs far larger or smaller than usual"},
    {"mixed=1", "mixed dtypes"},
    {"contiguous=0", "tensors that are not contiguous"},
    {"aligned=0", "rows that are not 16-byte aligned"},
    {"unit_stride=0", "channels that are not adjacent"},
    {"broadcast=1", "a stride of 0"},
    {"far=1", "offsets past 2^31"},
};

// GQA needs at least two query heads for each KV head.
bool follows_from_gqa(const Clause& clause, const Where& trigger) {
  const auto has = [&](const std::string& text) {
    return std::ranges::count(trigger, text, &Clause::text) > 0;
  };
  const int64_t heads = parse_integer(clause.values[0]).value_or(0);
  return clause.key == "hq" && clause.relation == ">=" && has("hkv!=hq") &&
         (heads == 2 || has("hkv>=" + std::to_string((heads + 1) / 2)));
}

// As in " with GQA, in fp16, when tk>=65".
std::string describe_trigger(const Where& trigger, bool in_gradient) {
  Words features;
  Words places;
  Words conditions;
  for (const Clause& clause : trigger) {
    const std::string text = clause.text();
    if ((text == "grad!=none" && in_gradient) || follows_from_gqa(clause, trigger)) continue;
    if (kFeatures.contains(text)) {
      features.push_back(kFeatures.at(text));
    } else if (clause.key == "dtype" && clause.relation == "=") {
      places.push_back("in " + listed(clause.values, "or"));
    } else if (clause.key == "inputs" && clause.relation == "=") {
      places.push_back("on the input pattern " + listed(clause.values, "or"));
    } else if (!clause.modulus.empty() && text.ends_with("!=0")) {
      conditions.push_back(clause.key + " is not a multiple of " + clause.modulus);
    } else {
      conditions.push_back(text);
    }
  }
  if (!features.empty()) places.insert(places.begin(), "with " + listed(features));
  if (!conditions.empty()) places.push_back("when " + listed(conditions));
  return places.empty() ? ", whatever the sizes and options" : " " + join(places, ", ");
}

std::string describe_occasion(const Failure& failure) {
  const Result& result = failure.result;
  if (const auto trigger = trigger_of(failure)) {
    const auto is_its_gradient = [&](const Operand& x) {
      return x.name == result.findings[0].tensor && x.is_backward();
    };
    return describe_trigger(*trigger,
                            std::ranges::any_of(result.c.signature->operands, is_its_gradient));
  }
  if (!failure.after.empty()) return " after an earlier call in the same process";
  return comes_and_goes(failure) ? " in some runs of a case, and not in others" : "";
}

}  // namespace

std::string listed(Words items, const std::string& last_word) {
  if (items.size() < 2) return join(items, "");
  const std::string last = std::move(items.back());
  items.pop_back();
  return join(items, ", ") + " " + last_word + " " + last;
}

std::string describe_symptom(const Finding& finding) {
  const std::string tensor = finding.tensor.empty() ? "its result" : finding.tensor;
  switch (finding.symptom) {
    case Symptom::crash:
      return "it crashes";
    case Symptom::hang:
      return "it hangs";
    case Symptom::error:
      return "it ends in an error";
    case Symptom::sanitizer:
      return "compute-sanitizer finds an error";
    case Symptom::stray_write:
      return "it writes outside " + (finding.tensor.empty() ? "its buffers" : tensor);
    case Symptom::input_changed:
      return "it overwrites its input " + finding.tensor;
    case Symptom::unwritten:
      return "part of " + tensor + " is never written";
    case Symptom::not_finite:
      return tensor + " has NaN or Inf";
    case Symptom::out_of_bound:
      return tensor + " is wrong";
    case Symptom::nondeterministic:
      return tensor + " differs between reruns";
    case Symptom::dependence:
      return tensor + " depends on later tokens, on other sequences or on how the call is split";
    case Symptom::systematic:
      return tensor + " has a systematic error";
  }
  return "";
}

std::string describe_fault(const Failure& failure) {
  const Finding& finding = failure.result.findings[0];
  std::string text = describe_symptom(finding) + describe_occasion(failure);
  const std::string& said = finding.message;
  if (finding.symptom == Symptom::crash)
    return text + ": " + in_one_line(said.substr(0, said.find_first_of(";\n")), kMessageLength);
  if (finding.symptom == Symptom::error)
    return text + ": " + in_one_line(without_frames(said), kMessageLength);
  // A wrong output explains wrong gradients, but an overwritten input explains no wrong output.
  const auto& findings = failure.result.findings;
  const auto values = std::ranges::find_if(findings, is_about_values);
  if (values == findings.begin() || values == findings.end()) return text;
  return text + "; also, " + describe_symptom(*values);
}

const char* recorded_name(Rank rank) {
  constexpr std::array kNames{"silent", "loud", "silent_at_edge", "loud_at_edge"};
  return kNames.at(size_t(rank));
}

}  // namespace attncheck::inline runner
