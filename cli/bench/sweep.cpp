// Crosses the base cases with the lists of batches, lengths and other keys.
#include "cli/bench/sweep.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "runner/timing/measure.hpp"

namespace attncheck {
namespace {

using Words = std::vector<std::string>;
using Keys = std::map<std::string, std::string>;

constexpr size_t kMostCases = 4096;          // hours of timing: more is a slip
constexpr int64_t kLargestSize = INT32_MAX;  // of a dimension in a case line

struct Defaults {
  const char* batches;
  const char* lengths;
  int64_t heads;
  int64_t head_dim;
};

constexpr Defaults kOnGpu{"1,4", "512,2048,8192,32768", 16, 128};
constexpr Defaults kOnHost{"1,2", "32,64", 2, 32};

// As in "512" and "32k".
std::optional<int64_t> parse_size(std::string_view text) {
  const bool kilo = text.ends_with('k') || text.ends_with('K');
  const int64_t unit = kilo ? 1024 : 1;
  const int64_t number = parse_integer(text.substr(0, text.size() - kilo)).value_or(0);
  return number >= 1 && number <= kLargestSize / unit ? std::optional(number * unit) : std::nullopt;
}

// "1k..8k" doubles from the one to the other.
std::vector<int64_t> parse_sizes(const std::string& flag, const Words& lists) {
  std::vector<int64_t> sizes;
  for (const std::string& item : split(join(lists, ","), ", ")) {
    const size_t dots = item.find("..");
    const auto first = parse_size(item.substr(0, dots));
    const auto last = dots == std::string::npos ? first : parse_size(item.substr(dots + 2));
    if (!first || !last || *last < *first) {
      throw UsageError(
          fmt::format("{} {}: give sizes from 1, as in 1,4,16 or 2k, or 512..32k", flag, item));
    }
    for (int64_t size = *first; size < *last; size *= 2) sizes.push_back(size);
    sizes.push_back(*last);
  }
  if (sizes.empty()) throw UsageError(flag + " needs a size");
  return sizes;
}

Words dimensions_along(const Signature& signature, Axis axis) {
  Words names;
  for (const Dimension& x : signature.dimensions) {
    if (x.axis == axis) names.push_back(x.name);
  }
  return names;
}

// Unset for a line of another operator. The operator's name may be left out.
std::optional<Keys> read_keys(const Signature& signature, const std::string& line) {
  Words words = split(line);
  if (const Operator* op = named_operator(line)) {
    if (&op->signature != &signature) return std::nullopt;
    words.erase(words.begin());
  }
  Keys keys;
  for (const std::string& word : words) {
    const size_t equals = word.find('=');
    if (equals == std::string::npos) {
      throw UsageError(fmt::format("'{}' is not of the form key=value", word));
    }
    if (!keys.emplace(word.substr(0, equals), word.substr(equals + 1)).second) {
      throw UsageError(word.substr(0, equals) + " is given twice");
    }
  }
  return keys;
}

std::vector<Keys> crossed(const std::vector<Keys>& bases, const Signature& signature,
                          const std::string& sweep) {
  const size_t equals = std::min(sweep.find('='), sweep.size());
  const std::string key = sweep.substr(0, equals);
  Words values = split(sweep.substr(equals), "=, ");
  if (values.empty()) throw UsageError("--sweep " + sweep + ": give a key and values: d=64,128");
  if (contains(names_of(signature.dimensions), key)) {
    const auto sizes = parse_sizes("--sweep " + key, std::exchange(values, {}));
    for (const int64_t size : sizes) values.push_back(std::to_string(size));
  }
  if (bases.size() * values.size() > kMostCases) {
    throw UsageError(fmt::format("the sweep has more than {} cases", kMostCases));
  }
  std::vector<Keys> all;
  for (const Keys& base : bases) {
    for (const std::string& value : values) all.emplace_back(base)[key] = value;
  }
  return all;
}

class Sweeper {
 public:
  Sweeper(const BenchArguments& arguments, const std::vector<const Kernel*>& kernels)
      : arguments_(arguments),
        kernels_(kernels),
        signature_(kernels[0]->op->signature),
        defaults_(std::ranges::count(kernels, "host", &Kernel::device) > 0 ? kOnHost : kOnGpu) {}

  std::vector<Series> series() {
    std::vector<Keys> bases;
    for (const std::string& line : arguments_.cases) {
      if (const auto keys = read_keys(signature_, line)) bases.push_back(*keys);
    }
    if (arguments_.cases.empty()) bases.push_back(default_base());
    Words sweeps = arguments_.sweeps;
    if (!arguments_.dtypes.empty()) sweeps.push_back("dtype=" + join(arguments_.dtypes, ","));
    Words swept;
    if (!arguments_.batches.empty() || !arguments_.tokens.empty())
      swept.push_back(signature_.dimensions[0].name);
    if (arguments_.forward_only) swept.emplace_back("grad");
    for (const std::string& sweep : sweeps) {
      const std::string key = sweep.substr(0, sweep.find('='));
      if (contains(swept, key))
        throw UsageError(fmt::format("two flags set {}: give all its values in one list", key));
      swept.push_back(key);
      bases = crossed(bases, signature_, sweep);
    }
    for (const Keys& base : bases) add_points(completed(base));
    return std::move(all_);
  }

 private:
  // The first that every kernel's domain allows, else the first.
  [[nodiscard]] std::string allowed(const std::string& key, const Words& values) const {
    const auto found = std::ranges::find_if(values, [&](const std::string& value) {
      return std::ranges::all_of(kernels_, [&](const Kernel* kernel) {
        return allows(kernel->domain, signature_, key, value);
      });
    });
    return found == values.end() ? values[0] : *found;
  }

  [[nodiscard]] Keys default_base() const {
    Keys keys;
    if (const Words heads = dimensions_along(signature_, Axis::head); !heads.empty()) {
      keys[heads[0]] = allowed(heads[0], {std::to_string(defaults_.heads), "1"});
    }
    for (const Kernel* kernel : kernels_) {
      for (const std::string& name : short_dimensions(*kernel)) keys[name] = "1";
    }
    return keys;
  }

  [[nodiscard]] Keys completed(Keys keys) const {
    const bool has_heads = !dimensions_along(signature_, Axis::head).empty();
    const int64_t width = defaults_.head_dim * (has_heads ? 1 : defaults_.heads);
    for (const auto& [name, axis, fallback] : signature_.dimensions) {
      if (axis != Axis::channel || !fallback.empty()) continue;
      keys.emplace(name, allowed(name, {std::to_string(width), "128", "64", "32", "16"}));
    }
    keys.emplace("dtype", allowed("dtype", {"bf16", "fp16", "fp32"}));
    if (arguments_.forward_only || std::ranges::none_of(kernels_, &Kernel::has_backward)) {
      keys["grad"] = "none";
    }
    return keys;
  }

  void add_points(const Keys& base) {
    const std::string& batch = signature_.dimensions[0].name;
    const Words tokens = dimensions_along(signature_, Axis::token);
    Words open = tokens;
    std::erase_if(open, [&](const std::string& name) { return base.contains(name); });
    const bool by_default = arguments_.cases.empty();
    // A line that is a whole case stays that one case.
    std::vector<int64_t> lengths{0};
    if (!arguments_.lengths.empty()) {
      if (open.empty()) {
        throw UsageError("--length has nothing to set: the case gives " + join(tokens, " and "));
      }
      lengths = parse_sizes("--length", arguments_.lengths);
    } else if (!base.contains(tokens[0]) || (by_default && !open.empty())) {
      lengths = parse_sizes("--length", {defaults_.lengths});
    }
    std::vector<int64_t> batches{0};
    if (!arguments_.batches.empty()) {
      batches = parse_sizes("--batch", arguments_.batches);
    } else if (by_default && arguments_.tokens.empty() && !base.contains(batch)) {
      batches = parse_sizes("--batch", {defaults_.batches});
    }
    for (const int64_t sequences : batches) {
      for (const int64_t length : lengths) {
        Keys keys = base;
        if (sequences > 0) keys[batch] = std::to_string(sequences);
        for (const std::string& name : length > 0 ? open : Words{}) {
          keys[name] = std::to_string(length);
        }
        add_point(keys, tokens);
      }
    }
  }

  void add_point(const Keys& keys, const Words& tokens) {
    Words words;
    for (const auto& [key, value] : keys) words.push_back(key + "=" + value);
    const std::string& batch = signature_.dimensions[0].name;
    Case c = parse_case(signature_, words);
    require_timeable(c);
    int64_t length = 0;
    for (const std::string& name : tokens) length = std::max(length, c.integer(name));
    if (!arguments_.tokens.empty()) {
      const int64_t total = parse_sizes("--tokens", {arguments_.tokens}).back();
      c = parse_case(c.with(batch, std::max<int64_t>(total / length, 1)).line());
    }
    if (++count_ > kMostCases) {
      throw UsageError(fmt::format("the sweep has more than {} cases", kMostCases));
    }
    words = split(c.line());
    std::erase(words, batch + "=" + c.text(batch));
    for (const std::string& name : tokens) std::erase(words, fmt::format("{}={}", name, length));
    const std::string title = join(words, " ");
    auto series = std::ranges::find(all_, title, &Series::title);
    if (series == all_.end()) series = all_.insert(series, {.title = title});
    if (std::ranges::count(series->points, c, &Series::Point::c) > 0) return;
    series->points.push_back({.c = c, .batch = c.integer(batch), .length = length});
  }

  const BenchArguments& arguments_;
  const std::vector<const Kernel*>& kernels_;
  const Signature& signature_;
  Defaults defaults_;
  std::vector<Series> all_;
  size_t count_ = 0;
};

}  // namespace

std::vector<Series> series_to_time(const BenchArguments& arguments,
                                   const std::vector<const Kernel*>& kernels) {
  if (!arguments.tokens.empty() &&
      (!arguments.batches.empty() || parse_sizes("--tokens", {arguments.tokens}).size() > 1)) {
    throw UsageError("--tokens takes one size, and sets the batch in place of --batch");
  }
  return Sweeper(arguments, kernels).series();
}

const Operator* named_operator(const std::string& line) {
  const Words words = split(line);
  const bool named = !words.empty() && words[0].find('=') == std::string::npos;
  return named ? &find_operator(words[0]) : nullptr;
}

std::vector<std::string> short_dimensions(const Kernel& kernel) {
  const Signature& signature = kernel.op->signature;
  Words names = dimensions_along(signature, Axis::token);
  const size_t all = names.size();
  std::erase_if(names, [&](const std::string& name) {
    const auto takes = [&](const char* size) {
      return allows(kernel.domain, signature, name, size);
    };
    return takes("32") || !takes("1");
  });
  return names.size() < all ? names : Words{};
}

}  // namespace attncheck
