// Reads the attention layers from a Hugging Face config.json, as transformers would build them.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "fixtures/files/read_json.hpp"
#include "fixtures/text.hpp"
#include "properties/models/models.hpp"
#include "reference/operator.hpp"

namespace attncheck::inline properties {
namespace {

using nlohmann::json;
using Names = std::vector<std::string>;

constexpr uintmax_t kLargestFile = 16 << 20;  // a config with its labels has under 2 MiB
constexpr int64_t kUnstatedContext = 131072;

// What a model's type implies, and no key of its config says.
const Names kEncoders{"albert",     "bert",    "camembert", "deberta",  "deberta-v2",
                      "distilbert", "dinov2",  "electra",   "esm",      "modernbert",
                      "mpnet",      "roberta", "vit",       "wav2vec2", "xlm-roberta"};
const Names kWithSinks{"flint", "gpt_oss", "granite_swa", "granitemoe_swa", "hy_v4"};
const Names kUnscaled{"gemma3n_text", "gpt_neo", "mt5", "t5", "umt5"};
const Names kWindowInEveryLayer{"mistral", "mixtral",         "phi3",
                                "phimoe",  "recurrent_gemma", "starcoder2"};
// Their layers differ from the keys' usual meaning, so reading them would check other shapes.
const Names kUnreadable{"deepseek_v4",           "gemma4", "gemma4_text", "mimo_v2_flash",
                        "openai_privacy_filter", "zamba",  "zamba2"};
const Names kKnownAttention{"attention", "full_attention", "linear_attention", "sliding_attention"};
constexpr const char* kTryTable = "; `attncheck list` may have the model by name";

class Config {
 public:
  explicit Config(const json& keys)
      : keys_(keys), type_(find({"model_type"}) ? keys.at("model_type") : "") {}

  // As case lines.
  [[nodiscard]] Names layers() const {
    if (contains(kUnreadable, type_))
      throw UsageError(fmt::format("a config of type {} cannot be read{}", type_, kTryTable));
    for (const std::string kind : keys_.value("layer_types", json())) {
      const bool is_sparse_latent =
          kind == "indexed_attention" && find({"kv_lora_rank"}) && find({"index_topk"});
      if (kind.find("attention") != std::string::npos && !contains(kKnownAttention, kind) &&
          !is_sparse_latent)
        throw UsageError(
            fmt::format("its layers of type {} cannot be checked{}", printable(kind), kTryTable));
    }
    Names lines;
    for (const auto& line : find({"kv_lora_rank"}) ? latent_layers() : softmax_layers())
      std::ranges::copy(with_windows(line), std::back_inserter(lines));
    std::ranges::copy(linear_layers(), std::back_inserter(lines));
    if (lines.empty()) {
      throw UsageError(
          "it has no num_attention_heads, and no linear layer. If it leaves out the defaults of "
          "its class, write it whole with transformers: AutoConfig.from_pretrained(MODEL)"
          ".to_json_file(FILE, use_diff=False)");
    }
    return lines;
  }

 private:
  // The first of these keys that is there and not null.
  [[nodiscard]] const json* find(const Names& names) const {
    for (const auto& name : names) {
      if (keys_.contains(name) && !keys_.at(name).is_null()) return &keys_.at(name);
    }
    return nullptr;
  }

  // Without a fallback, one of the keys must be there.
  [[nodiscard]] int64_t size(const Names& names, std::optional<int64_t> fallback = {}) const {
    const json* value = find(names);
    // Some configs switch a feature off with 0 or -1.
    if (fallback && (value == nullptr || *value == 0 || *value == -1)) return *fallback;
    if (value == nullptr) throw UsageError("it has no " + names[0]);
    if (!value->is_number_integer() || *value < 1 || *value > INT32_MAX) {
      const auto name = std::ranges::find_if(names, [&](const auto& x) { return find({x}); });
      throw UsageError(*name + " must be a whole number from 1 to 2^31 - 1");
    }
    return *value;
  }

  [[nodiscard]] bool is_set(const std::string& name, bool fallback = false) const {
    const json* value = find({name});
    return value == nullptr ? fallback : *value != false && *value != 0;
  }

  [[nodiscard]] double number(const std::string& name) const {
    if (!keys_.at(name).is_number()) throw UsageError(name + " must be a number");
    return keys_.at(name);
  }

  [[nodiscard]] bool is_causal() const {
    return (!contains(kEncoders, type_) || is_set("is_decoder")) && is_set("is_causal", true) &&
           !is_set("use_bidirectional_attention");
  }

  [[nodiscard]] int64_t width() const { return size({"hidden_size", "n_embd", "d_model", "dim"}); }

  [[nodiscard]] int64_t context() const {
    return size({"max_position_embeddings", "n_positions", "max_seq_len", "model_max_length",
                 "seq_length", "max_source_positions"},
                kUnstatedContext);
  }

  [[nodiscard]] int64_t heads() const {
    return size({"num_attention_heads", "n_head", "n_heads", "decoder_attention_heads",
                 type_ == "mamba2" ? "" : "num_heads"},
                0);
  }

  [[nodiscard]] int64_t kv_heads() const {
    const bool one = is_set("multi_query", type_ == "falcon" || type_ == "gpt_bigcode");
    if (one && !is_set("new_decoder_architecture")) return 1;
    return size({"num_key_value_heads", "num_kv_heads", "multi_query_group_num"}, heads());
  }

  [[nodiscard]] std::string score_options() const {
    std::string words;
    if (find({"attention_multiplier"})) {
      words = fmt::format(" scale={:.6g}", number("attention_multiplier"));
    } else if (contains(kUnscaled, type_)) {
      words = " scale=1";
    } else if (find({"query_pre_attn_scalar"}) && keys_.at("query_pre_attn_scalar") != head_dim()) {
      words = fmt::format(" scale={:.6g}", 1 / std::sqrt(number("query_pre_attn_scalar")));
    }
    if (find({"attn_logit_softcapping"}))
      words += fmt::format(" softcap={}", number("attn_logit_softcapping"));
    if (is_set("alibi") || type_ == "bloom" || type_ == "mpt") words += " alibi=standard";
    return contains(kWithSinks, type_) ? words + " sinks=yes" : words;
  }

  // Gemma's configs leave out a head dim of 256, which is its class's default.
  [[nodiscard]] int64_t head_dim() const {
    const Names names{"head_dim", "attention_head_dim", "kv_channels", "d_kv"};
    if (find(names) != nullptr) return size(names);
    return type_.starts_with("gemma") ? 256 : width() / heads();
  }

  [[nodiscard]] Names softmax_layers() const {
    if (heads() == 0) return {};
    const std::string both_ways =
        fmt::format("softmax_attention hq={} hkv={} tq={} d={} dv={}{}", heads(), kv_heads(),
                    context(), head_dim(), size({"v_head_dim"}, head_dim()), score_options());
    if (!is_causal()) return {both_ways};
    const std::string causal = both_ways + " causal=bottom_right";
    return is_set("is_encoder_decoder") ? Names{causal, both_ways} : Names{causal};
  }

  // The layer without its window and with it, as far as the model has them.
  [[nodiscard]] Names with_windows(const std::string& full) const {
    const json kinds = keys_.value("layer_types", json());
    const auto has = [&](const char* kind) { return std::count(kinds.begin(), kinds.end(), kind); };
    const bool slides = kinds.is_array() ? has("sliding_attention") > 0
                                         : is_set("use_sliding_window", !type_.starts_with("qwen"));
    const int64_t window =
        size({"local_attention", "sliding_window", "attention_window_size", "window_size"}, 0);
    if (!slides || window == 0 || window >= context()) return {full};
    const std::string windowed =
        is_causal() ? fmt::format("{} window_left={}", full, window - 1)
                    : fmt::format("{0} window_left={1} window_right={1}", full, window / 2);
    const bool in_all =
        kinds.is_array() ? has("full_attention") == 0 : contains(kWindowInEveryLayer, type_);
    return in_all ? Names{windowed} : Names{full, windowed};
  }

  // The expanded form, and the absorbed form that decoding uses. With lists of keys, prefill uses
  // that too, and the lists stand for the causal mask.
  [[nodiscard]] Names latent_layers() const {
    const int64_t rotated = find({"qk_rope_head_dim"}) && keys_.at("qk_rope_head_dim") == 0
                                ? 0
                                : size({"qk_rope_head_dim"});
    const int64_t rank = size({"kv_lora_rank"});
    const std::string line = fmt::format("softmax_attention hq={}", size({"num_attention_heads"}));
    const std::string absorbed = fmt::format("{} hkv=1 tk={} d={} dv={} mla=yes grad=none", line,
                                             context(), rank + rotated, rank);
    if (find({"index_topk"}))
      return {fmt::format("{} tq={} topk={}", absorbed, context(), size({"index_topk"}))};
    return {fmt::format("{} tq={} d={} dv={} causal=bottom_right", line, context(),
                        size({"qk_nope_head_dim"}) + rotated, size({"v_head_dim"})),
            absorbed + " tq=4 causal=bottom_right"};
  }

  [[nodiscard]] Names linear_layers() const {
    const Names state{"ssm_state_size", "mamba_d_state", "state_size"};
    const Names mamba_heads{"mamba_num_heads", "mamba_n_heads", "n_mamba_heads", "num_heads"};
    if (find({"linear_num_key_heads"})) {
      return {fmt::format("gated_delta_rule h={} hv={} t={} d={} dv={}",
                          size({"linear_num_key_heads"}), size({"linear_num_value_heads"}),
                          context(), size({"linear_key_head_dim"}),
                          size({"linear_value_head_dim"}))};
    }
    if (type_ == "kimi_linear") {
      const Config own(keys_.contains("linear_attn_config") ? keys_.at("linear_attn_config")
                                                            : keys_);
      return {fmt::format("kda h={} t={} d={}", own.size({"linear_num_heads", "num_heads"}),
                          context(), own.size({"linear_head_dim", "head_dim"}))};
    }
    if (!find(state)) return {};
    const int64_t inner = size({"mamba_d_ssm"}, size({"mamba_expand", "expand"}, 2) * width());
    if (!find(mamba_heads))
      return {fmt::format("selective_scan t={} d={} n={}", context(), inner, size(state))};
    const int64_t count = size(mamba_heads);
    return {fmt::format("ssd h={} groups={} t={} d={} dv={}", count,
                        size({"mamba_n_groups", "mamba_ngroups", "n_groups"}, 1), context(),
                        size(state), size({"mamba_head_dim"}, inner / count))};
  }

  const json& keys_;
  const std::string type_;
};

}  // namespace

std::vector<Layer> read_model_config(const std::string& path) {
  std::error_code unreadable;
  if (std::filesystem::file_size(path, unreadable) > kLargestFile && !unreadable)
    throw UsageError(path + " has over 16 MiB, so it is no config.json");
  const std::string text = join(read_lines(path), "\n");
  try {
    const json all = parse_json(text);
    if (!all.is_object()) throw UsageError("it is not a JSON object");
    // A model that also takes images or sound keeps its language model apart.
    const bool nested = all.contains("text_config") && all.at("text_config").is_object();
    std::vector<Layer> layers;
    for (const auto& line : Config(nested ? all.at("text_config") : all).layers())
      layers.push_back({printable(path), simplified(parse_case(line))});
    return layers;
  } catch (const json::exception& error) {
    throw UsageError(path + ": " + describe_json_error(error));
  } catch (const UsageError& error) {
    throw UsageError(path + ": " + error.what());
  }
}

}  // namespace attncheck::inline properties
