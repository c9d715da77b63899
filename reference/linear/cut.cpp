// Runs a sequence as two calls. The state goes from the first to the second, and its gradient back.
#include "reference/linear/cut.hpp"

#include <fmt/core.h>

#include "fixtures/patterns.hpp"

namespace attncheck::linear {
namespace {

bool has_tokens(const Case& c, const std::string& name) {
  return c.axes(c.operand(name)).starts_with("bt");
}

// Runs the tokens of `part` from `first` on. A tensor in `carried` takes the place of the case's.
Arrays run_part(const RunKernel& run, const Case& part, int64_t first, const Arrays& inputs,
                const Arrays& carried) {
  Arrays own;
  for (const Operand* operand : part.operands()) {
    if (!operand->is_input()) continue;
    const std::string& name = operand->name;
    own[name] = carried.contains(name)
                    ? carried.at(name)
                    : slice(inputs.at(name), {0, has_tokens(part, name) ? first : 0, 0, 0},
                            part.shape(*operand));
  }
  return run(part, own);
}

// The tensors whose names start with `from`, under names that start with `to`.
Arrays renamed(const Arrays& all, const std::string& from, const std::string& to) {
  Arrays found;
  for (const auto& [name, array] : all) {
    if (name.starts_with(from)) found[to + name.substr(from.size())] = array;
  }
  return found;
}

// Replaces the part's tokens, and the state at the end that it shares with the whole.
void keep(const Case& c, const Arrays& part, int64_t first, const char* state, Arrays& results) {
  for (const auto& [name, array] : part) {
    if (!results.contains(name)) continue;
    if (has_tokens(c, name)) splice(results.at(name), array, {0, first, 0, 0});
    if (name.starts_with(state)) results.at(name) = array;
  }
}

}  // namespace

Equivalent cut(const Case& c) {
  const int64_t tokens = c.integer("t");
  const Site site{.seed = static_cast<uint32_t>(c.integer("seed")), .stream = stream_of("cut")};
  const int64_t at = 1 + random_word(site) % (tokens - 1);
  const Case whole = c.has_backward() ? c.with("grad", "all") : c;
  const Case head = whole.with("t", at).with("final_state", "yes");
  const Case tail = whole.with("t", tokens - at).with("initial_state", "given");
  return {"cut",
          fmt::format("with the sequence cut before token {} and its state carried over", at),
          [=](const RunKernel& run, const Arrays& inputs, Arrays& results) {
            Arrays first = run_part(run, head.with("grad", "none"), 0, inputs, {});
            const Arrays second =
                run_part(run, tail, at, inputs, renamed(first, "final_state", "initial_state"));
            const Arrays back = renamed(second, "dinitial_state", "dfinal_state");
            if (!back.empty()) first = run_part(run, head, 0, inputs, back);
            keep(head, first, 0, "dinitial_state", results);
            keep(tail, second, at, "final_state", results);
          }};
}

}  // namespace attncheck::linear
