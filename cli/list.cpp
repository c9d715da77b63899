// attncheck list: the operators, kernels, properties, profiles, input patterns and models.
#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "cli/commands.hpp"
#include "cli/common/console.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "harness/adapters.hpp"
#include "kernels/bundled.hpp"
#include "properties/models/models.hpp"

namespace attncheck {
namespace {

using json = nlohmann::ordered_json;

json describe(const Signature& signature) {
  json entry{{"name", signature.name}};
  for (const auto& [name, axis, fallback] : signature.dimensions) {
    entry["dimensions"].push_back(fallback.empty() ? name : name + "=" + fallback);
  }
  for (const auto& option : signature.options) {
    entry[option.opt_in || !option.needs.empty() ? "opt_in" : "options"].push_back(
        option.name + "=" +
        (option.numeric ? option.choices[0] + "|NUMBER" : join(option.choices, "|")) +
        (option.list ? "|N/N/..." : ""));
  }
  for (const auto& operand : signature.operands) {
    if (operand.role == Role::observed) continue;
    entry[operand.is_input() ? "inputs" : "outputs"].push_back(operand.name + "[" +
                                                               join(operand.dimensions, ",") + "]");
  }
  entry["constraints"] = signature.constraints;
  return entry;
}

json describe_bundled(const std::string& name) {
  const auto text = [](const char* declared) { return declared ? declared : ""; };
  json entry;
  std::vector<std::string> devices;
  for (const attncheck_kernel* kernel : bundled_kernels()) {
    if (kernel->name != name) continue;
    devices.emplace_back(kernel->device);
    entry = {{"name", name},
             {"summary", text(kernel->summary)},
             {"op", kernel->op},
             {"domain", text(kernel->domain)},
             {"options", text(kernel->options)},
             {"profile", text(kernel->profile)},
             {"deterministic", text(kernel->deterministic)},
             {"batch_invariant", text(kernel->batch_invariant)},
             {"bit_equal", text(kernel->bit_equal)},
             {"devices", devices}};
  }
  return entry;
}

json catalogue() {
  json all;
  const auto add = [&](const char* section, const auto& items) {
    for (const auto& item : items)
      all[section].push_back({{"name", item.name}, {"summary", item.summary}});
  };
  for (const Operator* op : operators()) all["operators"].push_back(describe(op->signature));
  for (const auto& name : bundled_kernel_names()) all["kernels"].push_back(describe_bundled(name));
  add("adapters", adapters());
  add("properties", all_properties());
  for (const auto& [name, roundings, summary] : named_profiles()) {
    all["profiles"].push_back({{"name", name}, {"summary", summary}, {"roundings", roundings}});
  }
  add("roundings", named_roundings());
  add("inputs", patterns());
  for (const Layer& layer : listed_layers()) {
    json& models = all["models"];
    if (models.empty() || models.back()["name"] != layer.model)
      models.push_back({{"name", layer.model}});
    models.back()["layers"].push_back("'" + Layer{layer.shape.signature->name, layer.shape}.name() +
                                      "'");
  }
  return all;
}

std::string as_text(const json& all) {
  std::string text;
  for (const auto& [section, entries] : all.items()) {
    text += (text.empty() ? "" : "\n") + section + "\n";
    for (const json& entry : entries) {
      text += fmt::format("  {:<20} {}\n", entry.at("name").get<std::string>(),
                          entry.value("summary", ""));
      for (const auto& [key, value] : entry.items()) {
        const std::string shown = value.is_array() ? join(value, " ") : value.get<std::string>();
        if (key != "name" && key != "summary" && !shown.empty())
          text += fmt::format("{:23}{}: {}\n", "", key, shown);
      }
    }
  }
  return text;
}

}  // namespace

int run_list(ListArguments& arguments, const std::string& /*command_line*/) {
  print(arguments.as_json ? catalogue().dump(2) + "\n" : as_text(catalogue()));
  return 0;
}

}  // namespace attncheck
