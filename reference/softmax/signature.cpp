// The signature of softmax_attention.
#include "reference/softmax/signature.hpp"

#include <utility>

#include "fixtures/dtype.hpp"
#include "fixtures/sequences.hpp"

namespace attncheck {
namespace {

Option window(std::string side) {
  Option option = whole_option(std::move(side),
                               {"-1", "0", "1", "7", "15", "16", "31", "63", "64", "100", "256"},
                               -1, INT32_MAX);
  option.counts_tokens = true;
  return option;
}

Operand by_pair(std::string name, std::vector<std::string> dimensions, const std::string& option) {
  return {.name = std::move(name),
          .dimensions = std::move(dimensions),
          .role = Role::parameter,
          .needs = {option},
          .letters = "bths",
          .order = "bhts"};
}

Operand by_head(std::string name, const std::string& option, const char* maker) {
  return {.name = std::move(name),
          .dimensions = {"hq"},
          .role = Role::parameter,
          .needs = {option},
          .dtype = "fp32",
          .maker = maker};
}

}  // namespace

Option number_option(std::string name, std::vector<std::string> choices, double least,
                     double most) {
  return {.name = std::move(name),
          .choices = std::move(choices),
          .numeric = true,
          .least = least,
          .most = most,
          .opt_in = true};
}

Option whole_option(std::string name, std::vector<std::string> choices, double least, double most) {
  Option option = number_option(std::move(name), std::move(choices), least, most);
  option.whole = true;
  return option;
}

Option scale_option(const std::string& tensor, std::string need) {
  Option option = number_option(tensor + "_scale", {"1", "0.75", "0.046875", "3"}, 1e-30, 1e30);
  option.needs = {std::move(need)};
  return option;
}

Signature attention_signature(std::string name) {
  return {.name = std::move(name),
          .dimensions = {{"b", Axis::batch, "1"},
                         {"hq", Axis::head, "1"},
                         {"hkv", Axis::head, "hq"},
                         {"tq", Axis::token, ""},
                         {"tk", Axis::token, "tq"},
                         {"d", Axis::channel, ""},
                         {"dv", Axis::channel, "d"}},
          .operands = {{"q", {"b", "tq", "hq", "d"}, Role::query},
                       {"k", {"b", "tk", "hkv", "d"}, Role::key},
                       {"v", {"b", "tk", "hkv", "dv"}, Role::value},
                       {"o", {"b", "tq", "hq", "dv"}, Role::output}},
          .constraints = "hq%hkv=0"};
}

void add_mask_and_bias(Signature& signature, std::vector<std::string> masks,
                       std::vector<std::string> biases) {
  signature.options.insert(
      signature.options.end(),
      {{.name = "mask", .choices = std::move(masks), .opt_in = true},
       {.name = "bias", .choices = std::move(biases), .opt_in = true},
       {.name = "bias_inf", .choices = {"no", "yes"}, .needs = {"bias"}, .of_inputs = true}});
  signature.derived.insert(
      signature.derived.end(),
      {{"mask_b", Axis::batch, "b", {"mask=full", "mask=per_batch", "mask=keys"}},
       {"mask_t", Axis::token, "tq", {"mask=full", "mask=per_batch", "mask=causal"}},
       {"mask_h", Axis::head, "hq", {"mask=full"}},
       {"bias_b", Axis::batch, "b", {"bias=full", "bias=per_batch"}},
       {"bias_h", Axis::head, "hq", {"bias=full", "bias=per_head"}}});
  Operand mask = by_pair("mask", {"mask_b", "mask_t", "mask_h", "tk"}, "mask");
  mask.dtype = "bool";
  mask.maker = "mask";
  Operand bias = by_pair("bias", {"bias_b", "tq", "bias_h", "tk"}, "bias");
  bias.maker = "bias";
  signature.operands.insert(signature.operands.end(), {mask, bias});
}

Signature softmax_signature() {
  Signature s = attention_signature("softmax_attention");
  s.operands[1].cache = s.operands[2].cache = true;
  s.operands[1].narrow = s.operands[2].narrow = dtype_names(DTypeKind::narrow);
  s.operands.push_back({"lse", {"b", "tq", "hq"}, Role::statistic});
  s.options = {{"causal", {"none", "bottom_right", "top_left"}},
               {"scale", {"default", "1", "0.3", "0.03", "0", "-0.2"}, true},
               window("window_left"),
               window("window_right"),
               number_option("softcap", {"0", "0.5", "2", "15", "30", "50"}, 0, 1e6),
               {.name = "alibi", .choices = {"none", "standard", "random"}, .opt_in = true},
               {.name = "sinks", .choices = {"no", "yes"}, .opt_in = true}};
  add_mask_and_bias(s, {"none", "full", "per_batch", "keys", "causal"},
                    {"none", "full", "per_head", "per_batch", "shared"});
  s.options.push_back(number_option("dropout", {"0", "0.1", "0.17", "0.5", "0.9"}, 0, 0.99));
  Operand keep = by_pair("keep", {"b", "tq", "hq", "tk"}, "dropout");
  keep.role = Role::observed;
  keep.dtype = "bool";
  s.operands.insert(s.operands.end(), {by_head("alibi_slopes", "alibi", "slope"),
                                       by_head("sinks", "sinks", "sink"), keep});
  add_sequences(s, {{"tq", "_q"}, {"tk", "_k"}});
  s.options.insert(s.options.end(),
                   {whole_option("splits", {"0", "1", "2", "3", "7", "16", "100"}, 0, 4096),
                    scale_option("k", "k.dtype=fp8"), scale_option("v", "v.dtype=fp8")});
  for (const std::string name : {"o", "q", "k", "v", "bias", "sinks"})
    s.add_gradient("d" + name, name);
  s.constraints +=
      " k.dtype=q8_0,q4_0->d%32=0 v.dtype=q8_0,q4_0->dv%32=0"
      " k.dtype=fp8,q8_0,q4_0->grad=none v.dtype=fp8,q8_0,q4_0->grad=none";
  add_serving(s);
  return s;
}

}  // namespace attncheck
