// Lists the adapters.
#include "harness/adapters.hpp"

#include <algorithm>
#include <array>
#include <vector>

namespace attncheck::inline harness {
namespace {

std::vector<Adapter> list_adapters() {
  std::vector<Adapter> all{
      {"torch:flash", "PyTorch's scaled_dot_product_attention, held to its flash back end"},
      {"torch:efficient", "the same, held to its memory-efficient back end (GPU)"},
      {"torch:cudnn", "the same, held to its cuDNN back end (GPU)"},
      {"torch:math", "the same, held to its math back end"},
      {"torch:flex", "PyTorch's flex_attention, compiled"},
      {"torch:varlen", "PyTorch's varlen_attn: packed sequences and windows (GPU)"},
      {"jax:xla", "jax.nn.dot_product_attention, by XLA"},
      {"jax:cudnn", "the same, by cuDNN (GPU)"},
      {"ggml:cpu", "ggml_flash_attn_ext of your own ggml build, on its CPU back end"},
      {"ggml:cuda", "the same, on its CUDA back end"},
      {"flash_attn:fa4", "flash-attn-4's flash_attn_func (GPU)"},
      {"flash_attn:fa4_deterministic", "the same, with deterministic=True"},
      {"flash_attn:fa4_varlen", "its flash_attn_varlen_func: packed, padded and paged (GPU)"},
  };
  all.insert(
      all.end(),
      {{"vllm:decode", "vLLM's Triton decode_attention_fwd: paged, split-KV, MLA"},
       {"sglang:decode", "SGLang's Triton decode_attention_fwd: a pool of tokens, split-KV"},
       {"sglang:extend", "its extend_attention_fwd: a cached prefix, and draft trees"},
       {"flashinfer:batch_prefill", "FlashInfer's BatchPrefillWithPagedKVCacheWrapper (GPU)"},
       {"flashinfer:batch_decode", "its BatchDecodeWithPagedKVCacheWrapper (GPU)"},
       {"flashinfer:mla", "its BatchMLAPagedAttentionWrapper (GPU)"},
       {"flash_mla:decode", "FlashMLA's dense flash_mla_with_kvcache (GPU)"}});
  for (const std::string family :
       {"linear_attn", "retention", "simple_gla", "gla", "hgrn", "delta_rule", "gated_delta_rule",
        "kda", "rwkv6", "rwkv7", "gsa"}) {
    const std::string op = family == "linear_attn" ? "linear_attention" : family;
    all.push_back({"fla:chunk_" + family, "FLA's chunked " + op + " (GPU)", op});
    all.push_back({"fla:fused_recurrent_" + family, "the same, token by token", op});
  }
  return all;
}

}  // namespace

std::span<const Adapter> adapters() {
  static const std::vector<Adapter> all = list_adapters();
  return all;
}

bool is_meant_as_adapter(const std::string& name) {
  return std::ranges::count(adapters(), name, &Adapter::name) > 0 ||
         std::ranges::any_of(
             std::array{"torch:", "jax:", "fla:", "flash_attn:fa4", "vllm:", "sglang:"},
             [&](const char* start) { return name.starts_with(start); });
}

}  // namespace attncheck::inline harness
