// --model and --tp, and the layers that a Hugging Face config gives.
#include <gmock/gmock.h>

#include "ctest/support/command.hpp"
#include "fixtures/errors.hpp"
#include "properties/models/models.hpp"

namespace attncheck::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<std::string> layers_in(const std::string& config, int64_t ranks = 1) {
  const Scratch scratch;
  scratch.write("config.json", config);
  std::vector<std::string> lines;
  for (const Layer& layer : find_model(scratch / "", ranks)) {
    const std::string line = layer.shape.line();
    const size_t dtype = line.find(" dtype=bf16");
    lines.push_back(line.substr(0, dtype) + line.substr(dtype + 11));
  }
  return lines;
}

TEST(ModelConfig, GivesEachKindOfLayer) {
  EXPECT_THAT(layers_in(R"({"n_embd": 768, "n_head": 12, "n_positions": 1024})"),
              ElementsAre("softmax_attention hq=12 tq=1024 d=64 causal=bottom_right"));
  EXPECT_THAT(layers_in(R"({"model_type": "bert", "hidden_size": 768, "num_attention_heads": 12,
                            "max_position_embeddings": 512})"),
              ElementsAre("softmax_attention hq=12 tq=512 d=64"));
  EXPECT_THAT(
      layers_in(R"({"text_config": {"num_attention_heads": 32, "num_key_value_heads": 16,
          "head_dim": 128, "query_pre_attn_scalar": 144, "attn_logit_softcapping": 50.0,
          "sliding_window": 4096, "max_position_embeddings": 8192}})",
                32),
      ElementsAre("softmax_attention tq=8192 d=128 causal=bottom_right scale=0.0833333 softcap=50",
                  "softmax_attention tq=8192 d=128 causal=bottom_right scale=0.0833333 "
                  "window_left=4095 softcap=50"));
  EXPECT_THAT(layers_in(R"({"num_attention_heads": 128, "kv_lora_rank": 512, "v_head_dim": 128,
                            "qk_rope_head_dim": 64, "qk_nope_head_dim": 128})",
                        8),
              ElementsAre(HasSubstr("hq=16 tq=131072 d=192 dv=128"),
                          HasSubstr("hq=16 hkv=1 tq=4 tk=131072 d=576 dv=512")));
  EXPECT_THAT(layers_in(R"({"num_attention_heads": 64, "kv_lora_rank": 512, "index_topk": 2048,
                            "qk_rope_head_dim": 64, "layer_types": ["indexed_attention"]})"),
              ElementsAre(HasSubstr("hq=64 hkv=1 tq=131072 d=576 dv=512 mla=yes topk=2048")));
  EXPECT_THAT(layers_in(R"({"model_type": "mamba2", "hidden_size": 4096, "num_heads": 128,
                            "state_size": 128, "n_groups": 8})"),
              ElementsAre("ssd h=128 groups=8 t=131072 d=128 dv=64"));
}

TEST(ModelConfig, LeavesOutAWindowThatIsSwitchedOff) {
  EXPECT_THAT(layers_in("\xEF\xBB\xBF{\r\n"
                        R"("hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2,
                           "sliding_window": 4096, "use_sliding_window": false, "head_dim": null})"),
              ElementsAre("softmax_attention hq=14 hkv=2 tq=131072 d=64 causal=bottom_right"));
}

TEST(ModelConfig, NamesWhatIsWrongWithIt) {
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"{}", "no num_attention_heads"},
           {R"({"layer_types": ["chunked_attention"]})", "chunked_attention cannot be checked"},
           {"[1]", "not a JSON object"},
           {R"({"n_head": 12,})", "line 1"},
           {R"({"n_head": "12", "n_embd": 768})", "n_head must be a whole number"},
           {R"({"n_head": 12})", "no hidden_size"},
           {R"({"n_head": 12, "n_embd": 768, "num_key_value_heads": 5})", "hkv"}}) {
    const auto read = [config = text] { layers_in(config); };
    EXPECT_THAT(read, ThrowsMessage<UsageError>(HasSubstr(cause)));
  }
}

Ran verify_model(const std::string& words) {
  return shell("attncheck verify --device host --cases 8 --model " + words);
}

TEST(Model, PassesOnlyOnceEachOfItsLayersWasCompared) {
  const Ran whole = verify_model("llama-3.1-70b --tp 8 flash");
  EXPECT_EQ(whole.status, 0) << whole;
  EXPECT_THAT(whole.out, HasSubstr("hq=8, hkv=1"));
  EXPECT_THAT(whole.out, HasSubstr("8 cases with the head counts of real models"));

  const Ran part = verify_model("kimi-k2 --tp 16 flash");
  EXPECT_EQ(part.status, 3) << part;
  EXPECT_THAT(part.out, HasSubstr("'kimi-k2 tp=16: hq=4 hkv=1 d=576 dv=512, causal'"));
  const Ran narrowed = verify_model("kimi-k2 --tp 16 flash --where d=192");
  EXPECT_EQ(narrowed.status, 0) << narrowed;
  EXPECT_THAT(narrowed.out, HasSubstr("d=576 dv=512, causal, which d=192 rules out"));
}

TEST(Model, IsNoPassWithoutACaseThatShowsTheLayer) {
  for (const auto& [words, cause] : std::vector<std::pair<std::string, std::string>>{
           {"llama-3.1-70b --tp 8 flash --where d=16", "no layer of softmax_attention that meets"},
           {"mamba-2 flash", "no layer of softmax_attention"},
           {"mistral-7b-v0.1 --tp 8 flash --where 'tk<=2048'", "more keys than that"}}) {
    const Ran ran = verify_model(words);
    EXPECT_EQ(ran.status, 3) << ran;
    EXPECT_THAT(ran.out, HasSubstr(cause));
  }
}

TEST(ModelConfig, TellsCausalLayersFromTheOthers) {
  const Scratch scratch;
  const auto layers = find_model(scratch.write("config.json", R"({"d_model": 1024,
      "decoder_attention_heads": 16, "is_encoder_decoder": true})"),
                                 1);
  ASSERT_EQ(layers.size(), 2);
  EXPECT_NE(layers[0].name(), layers[1].name());
  EXPECT_THAT(
      layers_in(R"({"num_attention_heads": 3, "head_dim": 256, "sliding_window": 512,
                            "use_bidirectional_attention": true, "alibi": 0})"),
      ElementsAre("softmax_attention hq=3 tq=131072 d=256",
                  "softmax_attention hq=3 tq=131072 d=256 window_left=256 window_right=256"));
}

TEST(Model, RefusesASlipBeforeAnyKernelRuns) {
  for (const auto& [words, cause] : std::vector<std::pair<std::string, std::string>>{
           {"llama-3.1-8", "llama-3.1-8b"},
           {"''", "--model is empty"},
           {"phi-4 --tp 4", "cannot be split among 4 ranks: it has hkv=10"},
           {"missing/config.json", "cannot read missing/config.json"},
           {"phi-4 --property range", "only the property workloads"}}) {
    const Ran ran = verify_model(words);
    EXPECT_EQ(ran.status, 2) << ran;
    EXPECT_THAT(ran.err, HasSubstr(cause));
  }
}

}  // namespace
}  // namespace attncheck::test
