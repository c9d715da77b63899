// Reads the table of models.
#include "properties/models/models.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "reference/operator.hpp"

namespace attncheck::inline properties {
namespace {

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

}  // namespace

std::span<const Layer> listed_layers() { return table().whole; }

std::span<const Layer> usual_layers() { return table().usual; }

std::vector<Layer> find_model(const std::string& name, int64_t ranks) {
  std::error_code ignored;
  const std::filesystem::path inside = std::filesystem::path(name) / "config.json";
  const bool is_file = name.ends_with(".json") || std::filesystem::is_regular_file(name, ignored);
  std::vector<Layer> layers = std::filesystem::exists(inside, ignored) || name.ends_with('/')
                                  ? read_model_config(inside)
                              : is_file ? read_model_config(name)
                                        : listed_model(name);
  for (Layer& layer : layers) layer = on_one_rank(layer, ranks);
  return layers;
}

}  // namespace attncheck::inline properties
