// Draws cases of softmax and cosine attention for the tests of their references.
#include "ctest/reference/softmax_cases.hpp"

#include <rapidcheck.h>

#include <random>

#include "fixtures/inputs.hpp"
#include "fixtures/patterns.hpp"
#include "fixtures/text.hpp"
#include "fixtures/where.hpp"

namespace attncheck {
namespace {

// The fast reference sums over blocks of this many tokens.
constexpr int64_t kBlock = 256;
// Keeps a drawn case to some tens of milliseconds.
constexpr int64_t kMostPairs = 200'000;

std::string draw_one(const std::vector<std::string>& choices) {
  return choices[draw(0, std::ssize(choices) - 1)];
}

int64_t draw_tokens() {
  const std::array<int64_t, 4> most{8, 3 * kTile, kBlock + 2 * kTile, 2 * kBlock + kTile};
  return draw(0, most[draw(0, 3)]);
}

Case draw_shape(Case c) {
  const int64_t tq = draw_tokens(), tk = draw(0, 3) == 0 ? tq : draw_tokens();
  const int64_t heads = std::max<int64_t>(kMostPairs / (tq * tk + 1), 2);
  const int64_t b = draw(1, std::min<int64_t>(heads, 3));
  const int64_t group = draw(1, std::min<int64_t>(heads / b, 3));
  const int64_t hkv = is_cosine(c) && group > 1 ? 1 : draw(1, heads / b / group > 1 ? 2 : 1);
  const auto channels = [&](int64_t step) {
    return step * draw(1, (draw(0, 3) < 3 ? 20 : 80) / step + 1);
  };
  const auto blocks = [&](const char* key) { return c.text(key).starts_with('q') ? 32 : 1; };
  c = c.with("b", b).with("hq", hkv * group).with("hkv", hkv).with("tq", tq).with("tk", tk);
  c = c.with("d", channels(is_cosine(c) ? c.integer("groups") : blocks("k.dtype")));
  return c.with("dv", channels(blocks("v.dtype")));
}

// Gives a key another value than its default, with all that this needs.
void switch_on(Case& c, const std::string& need) {
  const auto words = split(need, "=");
  const auto& options = c.signature->options;
  const auto option = std::ranges::find(options, words[0], &Option::name);
  if (option != options.end() && !c.meets(option->needs)) switch_on(c, option->needs[0]);
  c.keys[words[0]] =
      words.size() > 1 ? words[1] : draw_one({option->choices.begin() + 1, option->choices.end()});
}

}  // namespace

int64_t draw(int64_t least, int64_t most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}
Case draw_case(const Signature& signature) {
  Case c{&signature};
  for (const Option& option : signature.options) {
    if (option.uncommon) continue;
    const bool rare = option.name == "page";  // it rules out the backward pass
    const bool on = !option.needs.empty() || draw(0, rare ? 15 : 1) == (rare ? 15 : 1);
    if (on) c.keys[option.name] = draw_one(option.choices);
  }
  c.keys["dtype"] = draw_one({"bf16", "fp16", "fp32"});
  c.keys["inputs"] = patterns()[draw(0, 1) * draw(0, std::ssize(patterns()) - 1)].name;
  c.keys["sample"] = draw_one({"1", "1", "1", "2", "7"});
  c.keys["grad"] = draw_one({"all", "all", "all", "all", "all", "none", "q", "k+bias", "v"});
  c = c.with("seed", draw(0, 999));
  if (!is_cosine(c)) {
    if (draw(0, 5) == 5) {
      for (const char* key : {"k.dtype", "v.dtype"}) {
        c.keys[key] = draw_one({"fp8", "fp8", "q8_0", "q4_0"});
      }
    }
    if (c.keys.contains("k.dtype") || c.integer("page") > 0) c.keys["grad"] = "none";
  }
  return parse_case(pruned(draw_shape(c)).line());
}

Case draw_uncommon_case(const Signature& signature, const Option& wanted) {
  Case c = draw_case(signature).with("tq", draw(kTile + 1, 2 * kTile));
  c = c.with("tk", c.integer("tq") + draw(0, kTile));
  for (const Option& option : signature.options) {
    if (option.uncommon && c.meets(option.needs) && draw(0, 4) == 4) switch_on(c, option.name);
  }
  switch_on(c, wanted.name);
  for (int round = 0; round < 3; ++round) {
    for (const Clause& clause : constraints_of(signature)) {
      if (clause.holds(c)) continue;
      RC_PRE(clause.modulus.empty());
      c = pruned(clause.relation == "!=" ? c.without(clause.key)
                                         : c.with(clause.key, resolve(c, clause.values[0])));
    }
  }
  RC_PRE(c.meets({wanted.name}));
  RC_PRE(inconsistency(c).empty());
  return c;
}

Arrays inputs_with_dropout(const Case& c) {
  Arrays inputs = make_inputs(c);
  if (!is_cosine(c) && c.real("dropout") > 0) {
    std::mt19937 random(c.integer("seed"));
    std::bernoulli_distribution kept(1 - c.real("dropout"));
    inputs["keep"] = Array(c.shape(c.operand("keep")));
    for (double& x : inputs["keep"].values) x = kept(random);
  }
  return inputs;
}

}  // namespace attncheck
