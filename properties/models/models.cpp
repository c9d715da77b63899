// Finds a model's layers: in the table, in its config, or in a file of its cases.
#include "properties/models/models.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "reference/operator.hpp"

namespace attncheck::inline properties {
namespace {

constexpr int64_t kMostHeads = 4096;

struct Table {
  std::vector<Layer> whole;
  std::vector<Layer> usual;
};

Table read_table() {
  const std::map<std::string, std::string> files{
#include "models.inc"
  };
  Table table;
  std::set<std::string> shapes;
  for (const auto& line : split(files.at("table.txt"), "\n")) {
    if (line.starts_with('#')) continue;
    const auto words = split(line);
    table.whole.push_back({words[0], parse_case(join({words.begin() + 2, words.end()}, " "))});
    for (const auto& ranks : split(words[1], ",")) {
      Layer layer = on_one_rank(table.whole.back(), std::stoll(ranks));
      if (shapes.insert(Layer{words[2], layer.shape}.name()).second)
        table.usual.push_back(std::move(layer));
    }
  }
  return table;
}

const Table& table() {
  static const Table once = read_table();
  return once;
}

std::vector<Layer> listed_model(const std::string& name) {
  std::string lower = name;
  std::ranges::transform(name, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  std::vector<Layer> layers;
  std::vector<std::string> known;
  for (const Layer& layer : listed_layers()) {
    if (layer.model == lower) layers.push_back(layer);
    if (!contains(known, layer.model)) known.push_back(layer.model);
  }
  if (!layers.empty()) return layers;
  throw UsageError(std::string(unknown_name("model", lower, known).what()) +
                   "\nFor any other model, give its config.json, or a folder that holds one");
}

// Cases that differ only in their batch and lengths are one layer, at the longest of each.
std::vector<Layer> layers_of_cases(const std::string& path) {
  std::vector<Layer> layers;
  for (const Case& c : read_case_file(path)) {
    const Layer layer{printable(path), layer_shape(c)};
    const auto same = std::ranges::find_if(layers, [&](const Layer& x) {
      return x.shape.signature == c.signature && x.name() == layer.name();
    });
    if (same == layers.end()) {
      layers.push_back(layer);
      continue;
    }
    const Case before = same->shape;
    for (const Clause& x : layer.sizes(Axis::token))
      same->shape = same->shape.with(x.key, std::max(before.integer(x.key), c.integer(x.key)));
  }
  return layers;
}

void require_usable(const Layer& layer) {
  for (const Clause& heads : layer.sizes(Axis::head)) {
    if (layer.shape.integer(heads.key) <= kMostHeads) continue;
    throw UsageError(fmt::format("{}: it has {}, and the limit is {} heads", layer.model,
                                 heads.text(), kMostHeads));
  }
  for (const Clause& tokens : layer.sizes(Axis::token)) {
    if (layer.shape.integer(tokens.key) > 0) continue;
    throw UsageError(fmt::format("{}: a layer with {} has no tokens", layer.model, tokens.text()));
  }
}

}  // namespace

std::vector<Case> read_case_file(const std::string& path) {
  std::vector<Case> cases;
  int64_t number = 0;
  for (const auto& line : read_lines(path)) {
    ++number;
    const std::string text = line.substr(0, line.find('#'));
    try {
      if (!split(text).empty()) cases.push_back(parse_case(text));
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("{}:{}: {}", path, number, error.what()));
    }
  }
  if (cases.empty()) throw UsageError(path + " holds no case");
  return cases;
}

std::span<const Layer> listed_layers() { return table().whole; }

std::span<const Layer> usual_layers() { return table().usual; }

std::vector<Layer> find_model(const std::string& name, int64_t ranks) {
  std::error_code ignored;
  const std::filesystem::path inside = std::filesystem::path(name) / "config.json";
  const bool is_file = name.ends_with(".json") || std::filesystem::is_regular_file(name, ignored);
  std::vector<Layer> layers = std::filesystem::exists(inside, ignored) || name.ends_with('/')
                                  ? read_model_config(inside)
                              : name.ends_with(".txt") ? layers_of_cases(name)
                              : is_file                ? read_model_config(name)
                                                       : listed_model(name);
  for (Layer& layer : layers) {
    require_usable(layer);
    layer = on_one_rank(layer, ranks);
  }
  return layers;
}

}  // namespace attncheck::inline properties
