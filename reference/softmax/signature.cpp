// The signature of softmax_attention, and the values of its masks, biases, slopes and sinks. Like
// patterns, those values never change.
#include "reference/softmax/signature.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "fixtures/case.hpp"
#include "fixtures/patterns.hpp"
#include "fixtures/sequences.hpp"

namespace attncheck {
namespace {

using Row = std::span<double>;

// One row in eight sees nothing, and one nothing of its first 70 keys. The rest lose one key in
// four.
void hide(const Site& site, Row row, double hidden) {
  const auto chances = random_words(site, row.size(), 1);
  const uint32_t kind = random_word(site, 2) % 8;
  for (size_t key = 0; key < row.size(); ++key) {
    row[key] = chances[key] % 4 == 0 || kind == 0 || (kind == 1 && key < 70) ? hidden : row[key];
  }
}

// Whole blocks of 32 x 32, which a kernel may skip, and single keys in the others.
void hide_blocks(const Site& site, Row row, double hidden) {
  const auto chances = random_words(site, row.size(), 1);
  Site block = site;
  block.at[1] /= 32;
  const auto kinds = random_words(block, row.size() / 32 + 1, 2);
  for (size_t key = 0; key < row.size(); ++key) {
    const uint32_t kind = kinds[key / 32] % 4;
    if (kind < 2 || (kind == 2 && chances[key] % 8 == 0)) row[key] = hidden;
  }
}

// Padding at the start or at the end, or single keys.
void hide_keys(const Site& site, Row row, double hidden) {
  const auto chances = random_words(site, row.size(), 1);
  const uint32_t kind = random_word(site, 2) % 3;
  const size_t edge = random_word(site, 3) % site.keys;
  for (size_t key = 0; key < row.size(); ++key) {
    if (kind == 0 ? key < edge : kind == 1 ? key > edge : chances[key] % 4 == 0) row[key] = hidden;
  }
}

RowMaker mask_rows(const Case& c) {
  const std::string kind = c.text("mask");
  if (kind == "causal") {
    return elementwise([](const Site& s) { return s.at[3] <= s.at[1] + s.keys - s.queries; });
  }
  const auto hider = kind == "full" ? hide : kind == "keys" ? hide_keys : hide_blocks;
  return [hider](const Site& site, Row row) {
    std::ranges::fill(row, 1);
    hider(site, row, 0);
  };
}

RowMaker bias_rows(const Case& c) {
  return [hides = c.text("bias_inf") == "yes"](const Site& site, Row row) {
    normal_row(site, row);
    if (hides) hide(site, row, -HUGE_VAL);
  };
}

// With n the largest power of 2 among the heads: 2^(-8/n), its square and so on, and for the other
// heads the odd powers of 2^(-4/n). IEEE 754 fixes sqrt to the last bit, and pow not.
double standard_slope(uint64_t head, uint64_t heads) {
  const uint64_t n = std::bit_floor(heads);
  double base = 0x1p-4;
  for (uint64_t m = 1; m < n; m *= 2) base = std::sqrt(base);
  double slope = 1;
  for (uint64_t power = head < n ? 2 * head + 2 : 2 * (head - n) + 1; power > 0; power /= 2) {
    if (power % 2 == 1) slope *= base;
    base *= base;
  }
  return slope;
}

RowMaker slope_rows(const Case& c) {
  return elementwise(
      [standard = c.text("alibi") == "standard", heads = c.integer("hq")](const Site& s) {
        return standard ? standard_slope(s.at[0], heads) : 0.3 * unit(s);
      });
}

// About as large as an LSE, so that some take nearly all the weight and some none.
RowMaker sink_rows(const Case& /*c*/) {
  return elementwise([](const Site& s) { return 2 + 3 * normal(s); });
}

int64_t size_if(const Case& c, const char* dimension, const char* option, const Needs& kinds) {
  return std::ranges::count(kinds, c.text(option)) > 0 ? c.integer(dimension) : 1;
}

Option number(std::string name, std::vector<std::string> choices, double least, double most) {
  return {.name = std::move(name),
          .choices = std::move(choices),
          .numeric = true,
          .least = least,
          .most = most,
          .opt_in = true};
}

Option whole_number(std::string name, std::vector<std::string> choices, double least, double most) {
  Option option = number(std::move(name), std::move(choices), least, most);
  option.whole = true;
  return option;
}

Option descale(const std::string& tensor) {
  Option option = number(tensor + "_scale", {"1", "0.75", "0.046875", "3"}, 1e-30, 1e30);
  option.needs = {tensor + ".dtype=fp8"};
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

Operand by_head(std::string name, const std::string& option, RowMaker (*maker)(const Case&)) {
  return {.name = std::move(name),
          .dimensions = {"hq"},
          .role = Role::parameter,
          .needs = {option},
          .dtype = "fp32",
          .maker = maker};
}

}  // namespace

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
      {{"mask_b", Axis::batch,
        [](const Case& c) { return size_if(c, "b", "mask", {"full", "per_batch", "keys"}); }},
       {"mask_t", Axis::token,
        [](const Case& c) { return size_if(c, "tq", "mask", {"full", "per_batch", "causal"}); }},
       {"mask_h", Axis::head, [](const Case& c) { return size_if(c, "hq", "mask", {"full"}); }},
       {"bias_b", Axis::batch,
        [](const Case& c) { return size_if(c, "b", "bias", {"full", "per_batch"}); }},
       {"bias_h", Axis::head,
        [](const Case& c) { return size_if(c, "hq", "bias", {"full", "per_head"}); }}});
  Operand mask = by_pair("mask", {"mask_b", "mask_t", "mask_h", "tk"}, "mask");
  mask.dtype = "bool";
  mask.maker = mask_rows;
  Operand bias = by_pair("bias", {"bias_b", "tq", "bias_h", "tk"}, "bias");
  bias.maker = bias_rows;
  signature.operands.insert(signature.operands.end(), {mask, bias});
}

Signature softmax_signature() {
  Signature s = attention_signature("softmax_attention");
  s.operands[1].cache = s.operands[2].cache = true;
  s.operands.push_back({"lse", {"b", "tq", "hq"}, Role::statistic});
  const std::vector<std::string> widths{"-1", "0",  "1",  "7",   "15", "16",
                                        "31", "63", "64", "100", "256"};
  s.options = {{"causal", {"none", "bottom_right", "top_left"}},
               {"scale", {"default", "1", "0.3", "0.03", "0", "-0.2"}, true},
               whole_number("window_left", widths, -1, INT32_MAX),
               whole_number("window_right", widths, -1, INT32_MAX),
               number("softcap", {"0", "0.5", "2", "15", "30", "50"}, 0, 1e6),
               {.name = "alibi", .choices = {"none", "standard", "random"}, .opt_in = true},
               {.name = "sinks", .choices = {"no", "yes"}, .opt_in = true}};
  add_mask_and_bias(s, {"none", "full", "per_batch", "keys", "causal"},
                    {"none", "full", "per_head", "per_batch", "shared"});
  s.options.push_back(number("dropout", {"0", "0.1", "0.17", "0.5", "0.9"}, 0, 0.99));
  Operand keep = by_pair("keep", {"b", "tq", "hq", "tk"}, "dropout");
  keep.role = Role::observed;
  keep.dtype = "bool";
  s.operands.insert(s.operands.end(), {by_head("alibi_slopes", "alibi", slope_rows),
                                       by_head("sinks", "sinks", sink_rows), keep});
  add_sequences(s, {{"tq", "_q"}, {"tk", "_k"}});
  s.options.insert(s.options.end(),
                   {whole_number("splits", {"0", "1", "2", "3", "7", "16", "100"}, 0, 4096),
                    descale("k"), descale("v")});
  for (const std::string name : {"o", "q", "k", "v", "bias", "sinks"})
    s.add_gradient("d" + name, name);
  s.constraints +=
      " k.dtype=q8_0,q4_0->d%32=0 v.dtype=q8_0,q4_0->dv%32=0"
      " k.dtype=fp8,q8_0,q4_0->grad=none v.dtype=fp8,q8_0,q4_0->grad=none";
  return s;
}

}  // namespace attncheck
