// The layers of real models: those of table.txt, and those that a model's own config describes.
#pragma once

#include "properties/models/layer.hpp"

namespace attncheck::inline properties {

// Every layer of the table, whole.
std::span<const Layer> listed_layers();

// The table's layers at each of their usual tensor-parallel sizes. No shape comes twice.
std::span<const Layer> usual_layers();

// Of a model in the table, a Hugging Face config.json or its folder, or a .txt file of cases.
// Throws UsageError.
std::vector<Layer> find_model(const std::string& name, int64_t ranks);

// The layers that a config.json describes. Throws UsageError.
std::vector<Layer> read_model_config(const std::string& path);

// One case on each line; # starts a comment. Throws UsageError.
std::vector<Case> read_case_file(const std::string& path);

}  // namespace attncheck::inline properties
