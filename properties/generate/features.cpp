// The classes of each feature, from an operator's signature.
#include "properties/generate/features.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <numeric>

#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"

namespace attncheck::inline properties {
namespace {

using Names = std::vector<std::string>;

constexpr int64_t kOpenEnded = INT64_MAX;
// Where a class has no upper end, sizes are drawn up to these.
constexpr int64_t kMostQueries = 8192;
constexpr int64_t kMostKeys = 1 << 20;
constexpr int64_t kMostRows = 4096;  // sequences or heads

Names along(const Signature& signature, Axis axis) {
  Names names;
  for (const Dimension& x : signature.dimensions) {
    if (x.axis == axis) names.push_back(x.name);
  }
  return names;
}

int64_t largest(const Case& c, const Names& names) {
  int64_t most = 1;
  for (const auto& name : names) most = std::max(most, c.integer(name));
  return most;
}

Case with_all(Case c, const Names& names, int64_t size) {
  for (const auto& name : names) c = c.with(name, size);
  return c;
}

// The cases in which the largest of these dimensions lies in a range.
FeatureClass sized(const std::string& what, const Names& names, int64_t least, int64_t most,
                   int64_t most_drawn = 0) {
  return {least == most        ? fmt::format("{}={}", what, least)
          : most == kOpenEnded ? fmt::format("{} over {}", what, least - 1)
                               : fmt::format("{} from {} to {}", what, least, most),
          [=](const Case& c) {
            return std::clamp(largest(c, names), least, most) == largest(c, names);
          },
          [=](Draw& draw, const Case& c) {
            return with_all(c, names, draw.spread(least, most == kOpenEnded ? most_drawn : most));
          }};
}

// One block for each head of each sequence then just fills a GPU, or just does not.
FeatureClass near_multiprocessors(const std::string& batch, const Names& heads) {
  constexpr int64_t kNear = 4;
  return {
      "as many heads in all as a GPU has multiprocessors",
      [=](const Case& c) {
        const int64_t blocks = c.integer(batch) * largest(c, heads);
        return std::ranges::any_of(kMultiprocessors,
                                   [&](int64_t n) { return std::abs(blocks - n) <= kNear; });
      },
      [=](Draw& draw, const Case& c) {
        const int64_t each = heads.empty() ? 1 : draw.pick({1, 2, 4});
        return with_all(c, heads, each).with(batch, draw.near(draw.pick(kMultiprocessors) / each));
      }};
}

// A size that counts blocks of another, as a sequence's pages do. A kernel may keep a table of
// them.
FeatureClass many_blocks(const Derived& blocks, const Option& size) {
  constexpr int64_t kMany = 1024;
  constexpr int64_t kMost = 1 << 16;
  return {fmt::format("{} over {}", blocks.name, kMany),
          [&](const Case& c) { return c.meets({size.name}) && c.integer(blocks.name) > kMany; },
          [&](Draw& draw, Case c) {
            c = c.with(size.name, draw.alternative(size));
            const int64_t count = draw.spread(kMany + 1, kMost);
            return c.with(blocks.of, std::min(c.integer(size.name) * count, kMostKeys));
          }};
}

// A kernel that plans by the mean length, or by the first, then misjudges the longest.
FeatureClass skewed_lengths(const std::string& batch, const Names& lengths) {
  constexpr int64_t kSkew = 4;
  return {"a few long sequences among many short ones",
          [=](const Case& c) {
            const auto each = sequence_lengths(c, lengths[0]);
            return !each.empty() && std::ranges::max(each) * std::ssize(each) >
                                        kSkew * std::reduce(each.begin(), each.end());
          },
          [=](Draw& draw, Case c) {
            c = with_all(c, lengths, draw.spread(kShortestOfTwoTiles, 512));
            c = c.with(batch, draw.spread(kPeriodOfLengths, 256)).with("varlen", "packed");
            std::vector<int64_t> each(kPeriodOfLengths, draw.pick({1, 1, 2, 4}));
            each[draw.between(0, kPeriodOfLengths - 1)] = c.integer(lengths[0]);
            return with_lengths(c, lengths[0], each);
          }};
}

Feature sizes(const Signature& signature) {
  const std::string& batch = signature.dimensions[0].name;
  const Names lengths = along(signature, Axis::token);
  const Names heads = along(signature, Axis::head);
  Feature classes{sized(lengths[0], {lengths[0]}, 1, 1)};
  for (const auto& name : lengths) {
    const bool last = name == lengths.back();
    classes.push_back(sized(name, {name}, 129, 1024));
    classes.push_back(sized(name, {name}, 1025, last ? 4096 : kOpenEnded, kMostQueries));
    if (!last) continue;
    classes.push_back(sized(name, {name}, 4097, 65536));
    classes.push_back(sized(name, {name}, 65537, kOpenEnded, kMostKeys));
  }
  classes.push_back(sized(batch, {batch}, 9, 64));
  classes.push_back(sized(batch, {batch}, 65, kOpenEnded, kMostRows));
  classes.push_back(near_multiprocessors(batch, heads));
  for (const Derived& x : signature.derived) {
    const auto size = std::ranges::find(signature.options, x.per, &Option::name);
    if (size != signature.options.end() && size->needs.empty())
      classes.push_back(many_blocks(x, *size));
  }
  if (!signature.ragged.empty()) classes.push_back(skewed_lengths(batch, lengths));
  if (heads.empty()) return classes;
  classes.push_back(sized("heads", heads, 17, 128));
  classes.push_back(sized("heads", heads, 129, kOpenEnded, kMostRows));
  return classes;
}

Feature options(const Signature& signature) {
  Feature classes;
  for (const Option& option : signature.options) {
    if (option.of_inputs || !option.needs.empty()) continue;
    classes.push_back({option.name,
                       [&](const Case& c) { return c.text(option.name) != option.choices[0]; },
                       [&](Draw& draw, const Case& c) {
                         return c.with(option.name, draw.other_value(c, option));
                       }});
  }
  std::vector<const Operand*> caches;
  for (const Operand& x : signature.operands) {
    if (!x.narrow.empty()) caches.push_back(&x);
  }
  if (caches.empty()) return classes;
  classes.push_back(
      {"a quantised cache", [=](const Case& c) { return !is_real(c.dtype(*caches[0])); },
       [=](Draw& draw, Case c) {
         Names taken = caches[0]->narrow;
         std::erase_if(taken, [&](const auto& x) { return !contains(draw.kernel.options, x); });
         if (taken.empty()) return c;
         const std::string dtype = draw.pick(taken);
         for (const Operand* x : caches) c = c.with(x->name + ".dtype", dtype);
         return c;
       }});
  return classes;
}

Feature values_of(const std::string& key, const Names& values) {
  Feature classes;
  for (const auto& value : values) {
    classes.push_back({key + "=" + value, [=](const Case& c) { return c.text(key) == value; },
                       [=](Draw&, const Case& c) { return c.with(key, value); }});
  }
  return classes;
}

// The extreme ones are left to `range`.
Feature input_patterns() {
  Names names;
  for (const Pattern& pattern : patterns()) {
    if (pattern.kind != PatternKind::extreme) names.emplace_back(pattern.name);
  }
  return values_of("inputs", names);
}

// From a constraint such as hq%hkv=0. The number of heads changes little, but stays two groups or
// more in most cases: with one, a kernel cannot take the wrong one.
Feature group_sizes(const Signature& signature) {
  const Where& constraints = constraints_of(signature);
  const auto shared = std::ranges::find_if(constraints, [&](const Clause& x) {
    return contains(along(signature, Axis::head), x.modulus);
  });
  if (shared == constraints.end()) return {};
  const auto group = [many = shared->key, few = shared->modulus](
                         const char* name, bool (*test)(uint64_t),
                         const std::vector<int64_t>& usual) {
    return FeatureClass{
        name,
        [=](const Case& c) { return c.integer(few) > 0 && test(c.integer(many) / c.integer(few)); },
        [=](Draw& draw, const Case& c) {
          const int64_t size = draw.pick(usual);
          const int64_t least = size == 1 || draw.one_in(4) ? 1 : 2;
          const int64_t groups = std::max(least, (c.integer(many) + size - 1) / size);
          return c.with(many, groups * size).with(few, groups);
        }};
  };
  return {
      group("heads in no groups", [](uint64_t n) { return n == 1; }, {1}),
      group("groups of 2, 4 or 8 heads",
            [](uint64_t n) { return n > 1 && n <= 8 && std::has_single_bit(n); }, {2, 4, 8}),
      group("groups of 3, 5, 6 or 7 heads",
            [](uint64_t n) { return n > 1 && n <= 8 && !std::has_single_bit(n); }, {3, 5, 6, 7}),
      group("groups of over 8 heads", [](uint64_t n) { return n > 8; },
            {12, 16, 16, 20, 32, 71, 128})};
}

Feature head_dims(const Signature& signature) {
  const Names widths = along(signature, Axis::channel);
  if (widths.empty()) return {};
  const auto range = [&](int64_t least, int64_t most, const std::vector<int64_t>& usual) {
    FeatureClass one = sized(widths[0], {widths[0]}, least, most);
    // A dimension that copies the first keeps doing so.
    one.give = [=, &signature](Draw& draw, Case c) {
      for (const Dimension& x : signature.dimensions) {
        if (x.fallback == widths[0]) c = c.without(x.name);
      }
      return c.with(widths[0], draw.pick(usual));
    };
    return one;
  };
  return {range(1, 32, {16, 32}), range(33, 64, {40, 64, 64}), range(65, 127, {80, 96, 112}),
          range(128, 128, {128}), range(129, kOpenEnded, {192, 256, 256})};
}

}  // namespace

const std::vector<Feature>& features_of(const Signature& signature) {
  static std::mutex mutex;
  static std::map<const Signature*, std::vector<Feature>> known;
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = known.try_emplace(&signature);
  if (is_new) {
    entry->second = {sizes(signature),       options(signature),
                     input_patterns(),       values_of("dtype", dtype_names()),
                     group_sizes(signature), head_dims(signature)};
    std::erase_if(entry->second, [](const Feature& x) { return x.empty(); });
  }
  return entry->second;
}

}  // namespace attncheck::inline properties
