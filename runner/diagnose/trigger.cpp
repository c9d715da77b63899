// Finds the conditions under which a fault shows.
#include "runner/diagnose/trigger.hpp"

#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/patterns.hpp"
#include "fixtures/text.hpp"
#include "properties/generate/shrink.hpp"
#include "properties/ordinary.hpp"
#include "runner/diagnose/probe_cases.hpp"

namespace attncheck::inline runner {
namespace {

using Words = std::vector<std::string>;

constexpr const char* kAlways = "always";

// The sizes of the tiles and vectors whose tails kernels get wrong.
constexpr std::array<int64_t, 5> kTiles{8, 16, 32, 64, 128};

class Search {
 public:
  Search(const Case& c, const std::function<Shows(const Case&)>& shows) : c_(c), shows_(shows) {}

  // What says most comes first, in case time runs out. An option that there is no time to ask
  // about stays in the trigger, since shrinking tries options first and has kept it.
  Where run(bool subtle) && {
    subtle_ = subtle;
    const auto is_option = [&](const auto& key) {
      return contains(names_of(c_.signature->options), key);
    };
    auto keys = optional_keys(c_);
    const auto others = std::ranges::stable_partition(keys, is_option);
    std::for_each(keys.begin(), others.begin(), [&](const auto& key) { vary_key(key); });
    if (subtle && !trigger_.empty()) return std::move(trigger_);
    for (const Dimension& dimension : c_.signature->dimensions) vary_apart(dimension);
    for (const auto& key : others) vary_key(key);
    for (const Axis axis : {Axis::batch, Axis::head, Axis::token}) vary_sizes(axis);
    if (c_.has_backward() && ask(c_.with("grad", "none")) == Shows::no) add("grad", "!=", {"none"});
    vary_sizes(Axis::channel);
    if (const Split dtypes = vary("dtype", dtype_names()); !dtypes.passing.empty()) {
      add("dtype", "=", dtypes.failing);
    }
    vary_variant();
    return std::move(trigger_);
  }

 private:
  struct Split {
    Words failing;  // the case's own value is among them
    Words passing;
  };

  // A case that breaks a condition which is already known says nothing of another.
  [[nodiscard]] bool is_within(const Case& c) const {
    return inconsistency(c).empty() && holds(trigger_, c);
  }

  [[nodiscard]] Shows ask(const Case& other) const {
    const Case c = simplified(pruned(other));
    return is_within(c) ? shows_(c) : Shows::unknown;
  }

  void add(const std::string& key, const char* relation, Words values, std::string modulus = "") {
    const Clause clause{.key = key,
                        .modulus = std::move(modulus),
                        .relation = relation,
                        .values = std::move(values)};
    const bool known = std::ranges::count(trigger_, clause.text(), &Clause::text) > 0;
    if (!known && clause.holds(c_)) trigger_.push_back(clause);
  }

  [[nodiscard]] Split vary(const std::string& key, const Words& values) const {
    Split split{.failing = {c_.text(key)}};
    for (const auto& value : values) {
      if (value == c_.text(key)) continue;
      const Shows answer = ask(c_.with(key, value));
      if (answer == Shows::yes) split.failing.push_back(value);
      if (answer == Shows::no) split.passing.push_back(value);
    }
    return split;
  }

  void vary_key(const std::string& key) {
    const Case without = pruned(c_.without(key));
    const Shows answer = ask(without);
    if (answer == Shows::refused) return vary_with_partner(key);
    if ((inconsistency(without).empty() && !is_within(without)) || answer == Shows::yes ||
        (key == "inputs" && answer != Shows::no))
      return;
    const auto& options = c_.signature->options;
    const auto option = std::ranges::find(options, key, &Option::name);
    if (option != options.end()) return vary_option(*option);
    if (key == "inputs") return add(key, "=", vary(key, names_of(patterns())).failing);
    if (key.ends_with("gain")) return add(key, "!=", {c_.without(key).text(key)});
    if (key == "storage" || key == "config") return add(key, "=", {c_.text(key)});
    if (key.ends_with(".seed")) return;
    if (key.ends_with(".dtype")) {
      const bool real = is_real(parse_any_dtype(c_.text(key)));
      return real ? add("mixed", "=", {"1"}) : add(key, "=", {c_.text(key)});
    }
    // The key places a tensor in memory. The narrowest trait that it gives the case describes it.
    for (const char* trait :
         {"far=1", "broadcast=1", "unit_stride=0", "aligned=0", "contiguous=0"}) {
      const Clause clause = parse_where(*c_.signature, trait).at(0);
      if (clause.holds(c_) && !clause.holds(with_dense_tensors(c_)))
        return add(clause.key, "=", clause.values);
    }
  }

  // The kernel may take the key only together with another, as the two sides of a window. If not,
  // every case of this kernel has it.
  void vary_with_partner(const std::string& key) {
    for (const auto& other : optional_keys(c_)) {
      const Case neither = pruned(c_.without(other).without(key));
      if (other == key || !is_within(neither) || ask(c_.without(other)) != Shows::refused) continue;
      if (const Shows answer = ask(neither); answer == Shows::no || answer == Shows::unknown)
        return add(key, "!=", {c_.without(key).text(key)});
    }
  }

  void vary_option(const Option& option) {
    const std::string& key = option.name;
    const std::string& usual = option.choices[0];
    // Windows and lists of lengths fail or pass by the sizes, and not by their own values.
    if (option.counts_tokens || option.list || subtle_) return add(key, "!=", {usual});
    const auto [failing, passing] = vary(key, {option.choices.begin() + 1, option.choices.end()});
    const auto not_positive = [](const std::string& x) { return parse_real(x).value_or(1) <= 0; };
    if (passing.empty()) return add(key, "!=", {usual});
    if (std::ranges::all_of(failing, not_positive) && std::ranges::none_of(passing, not_positive)) {
      return add(key, "<=", {"0"});
    }
    add(key, "=", failing);
  }

  // A dimension that follows another comes first, since it changes when that one does.
  void vary_sizes(Axis axis) {
    for (const bool followers : {true, false}) {
      for (const Dimension& x : c_.signature->dimensions) {
        if (x.axis == axis && follows(x) == followers) vary_size(x);
      }
    }
  }

  [[nodiscard]] bool follows(const Dimension& dimension) const {
    return copies(dimension) && !c_.keys.contains(dimension.name);
  }

  // Those that follow the dimension stay behind, where they would leave the trigger.
  [[nodiscard]] Case resized(const std::string& name, int64_t size) const {
    Case c = c_.with(name, size);
    for (const Dimension& x : c_.signature->dimensions) {
      if (follows(x) && x.fallback == name && !is_within(c)) c = c.with(x.name, c_.text(name));
    }
    return c;
  }

  void vary_size(const Dimension& dimension) {
    const std::string& name = dimension.name;
    const int64_t size = c_.integer(name);
    if (size == 0) {
      if (c_.keys.contains(name)) add(name, "=", {"0"});
      return;
    }
    if (dimension.axis == Axis::channel) {
      if (!vary_tail(name) && !copies(dimension)) vary_head_dim(name);
      return;
    }
    const bool least = size > 1 && c_.keys.contains(name) && is_least(dimension);
    const bool tail = dimension.axis == Axis::token && vary_tail(name);
    if (least) add(name, ">=", {std::to_string(size)});
    // Shrinking cannot tell whether a fault needs a size of 1, as one of a decoding path does.
    if (size == 1 && !tail && ask(c_.with(name, 2)) == Shows::no &&
        ask(c_.with(name, 5)) == Shows::no)
      add(name, "=", {"1"});
  }

  [[nodiscard]] bool is_least(const Dimension& dimension) const {
    const Case less = c_.with(dimension.name, c_.integer(dimension.name) - 1);
    // With a single key, most faults of a softmax vanish. That is not worth a condition.
    const bool single_key =
        dimension.axis == Axis::token && copies(dimension) && less.integer(dimension.name) == 1;
    if (single_key || !is_within(less)) return false;
    // Shrinking may have ended early. A trigger that says nothing else must not claim too much.
    const Shows answer = ask(less);
    if (answer == Shows::yes) return ask(c_.with(dimension.name, 2)) == Shows::no;
    return answer == Shows::no || trigger_.empty();
  }

  // The fault may need a dimension to differ from the one that it copies by default.
  void vary_apart(const Dimension& dimension) {
    const auto& [name, axis, other] = dimension;
    if (!copies(dimension) || c_.integer(name) == c_.integer(other)) return;
    const int64_t own = c_.integer(name);
    const int64_t others = c_.integer(other);
    const auto both_at = [&](int64_t size) {
      return ask(c_.with(dimension.fallback, size).without(dimension.name));
    };
    // Few cases have two head dims, so that stays in the trigger if there is no answer.
    const Shows larger = both_at(std::max(own, others));
    const bool stays = larger == Shows::no || (larger == Shows::unknown && axis == Axis::channel);
    if (!stays || both_at(std::min(own, others)) == Shows::yes) return;
    const bool one_way = ask(c_.with(name, others).with(other, own)) == Shows::no;
    add(name, !one_way ? "!=" : own < others ? "<" : ">", {other});
  }

  // Whether whole tiles pass, and the fault comes back in the tail of the next one.
  bool vary_tail(const std::string& name) {
    const int64_t size = c_.integer(name);
    const auto whole = [&](int64_t tile) { return (size + tile - 1) / tile * tile; };
    if (size % kTiles.back() == 0 || ask(resized(name, whole(kTiles.back()))) != Shows::no)
      return false;
    for (const int64_t tile : kTiles) {
      if (size % tile == 0 || ask(resized(name, whole(tile))) != Shows::no) continue;
      if (ask(resized(name, size + tile)) != Shows::yes) return false;
      add(name, "!=", {"0"}, std::to_string(tile));
      return true;
    }
    return false;
  }

  void vary_head_dim(const std::string& name) {
    const auto [failing, passing] = vary(name, {"32", "64", "128"});
    if (passing.empty()) return;
    const auto size = [](const std::string& x) { return std::stoll(x); };
    const std::string least = std::ranges::min(failing, {}, size);
    if (size(least) > size(passing.back())) return add(name, ">=", {least});
    add(name, "=", failing);
  }

  // A kernel that is slow to compile may have another dtype only with another head dim.
  void vary_variant() {
    const auto& dimensions = c_.signature->dimensions;
    const std::string& name = std::ranges::find(dimensions, Axis::channel, &Dimension::axis)->name;
    for (const auto& dtype : dtype_names()) {
      if (dtype == c_.text("dtype") || ask(c_.with("dtype", dtype)) != Shows::unknown) continue;
      for (const int64_t size : {64, 128}) {
        if (ask(c_.with("dtype", dtype).with(name, size)) != Shows::no) continue;
        add(name, "=", {c_.text(name)});
        return add("dtype", "=", {c_.text("dtype")});
      }
    }
  }

  const Case& c_;
  const std::function<Shows(const Case&)>& shows_;
  bool subtle_ = false;
  Where trigger_;
};

}  // namespace

Where find_trigger(const Case& smallest, const std::function<Shows(const Case&)>& shows,
                   bool subtle) {
  return Search(smallest, shows).run(subtle);
}

Where widened(const Where& a, const Where& b) {
  Where both;
  for (Clause clause : a) {
    const auto other = std::ranges::find_if(b, [&](const Clause& x) {
      return x.key == clause.key && x.modulus == clause.modulus &&
             (x.relation == clause.relation || (x.relation == "!=" && clause.relation == "=") ||
              (x.relation == "=" && clause.relation == "!="));
    });
    if (other == b.end()) continue;
    if (clause.relation != other->relation) {
      if (clause.relation == "=") clause = *other;  // as softcap!=0 holds for softcap=30
    } else if (clause.relation == "=") {
      std::ranges::copy_if(other->values, std::back_inserter(clause.values),
                           [&](const auto& x) { return !contains(clause.values, x); });
    } else if (clause.relation == ">=") {
      clause.values = {
          std::to_string(std::min(std::stoll(clause.values[0]), std::stoll(other->values[0])))};
    } else if (clause.values != other->values) {
      continue;
    }
    both.push_back(std::move(clause));
  }
  return both;
}

Clause negated(Clause clause) {
  static const std::map<std::string, std::string> opposites{{"=", "!="}, {"!=", "="}, {"<", ">="},
                                                            {">=", "<"}, {">", "<="}, {"<=", ">"}};
  clause.relation = opposites.at(clause.relation);
  return clause;
}

std::string to_string(const Where& trigger) {
  Words words(trigger.size());
  std::ranges::transform(trigger, words.begin(), &Clause::text);
  return words.empty() ? kAlways : join(words, " ");
}

std::optional<Where> trigger_of(const Failure& failure) {
  if (failure.trigger.empty()) return std::nullopt;
  return failure.trigger == kAlways ? Where{}
                                    : parse_where(*failure.result.c.signature, failure.trigger);
}

}  // namespace attncheck::inline runner
