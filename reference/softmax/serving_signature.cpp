// The options and tensors of softmax_attention that serving stacks need. See docs/serving.md.
#include <fmt/core.h>

#include <utility>

#include "fixtures/text.hpp"
#include "reference/softmax/signature.hpp"

namespace attncheck {
namespace {

Option choice(std::string name, std::vector<std::string> choices = {"no", "yes"}) {
  return {.name = std::move(name), .choices = std::move(choices), .opt_in = true};
}

Option& add(Signature& s, Option option, Needs needs = {}) {
  option.uncommon = true;
  if (!needs.empty()) option.needs = std::move(needs);
  return s.options.emplace_back(std::move(option));
}

void add_index(Signature& s, std::string name, std::string dimension, std::string need) {
  s.operands.push_back({.name = std::move(name),
                        .dimensions = {std::move(dimension)},
                        .role = Role::index,
                        .needs = {std::move(need)},
                        .dtype = "int32"});
}

// An input whose values follow from the case. With an `order`, it has that in every layout.
void add_input(Signature& s, Operand x) {
  if (x.letters.empty()) x.letters = x.order;
  x.dependent = true;
  s.operands.push_back(std::move(x));
}

// Each of the clauses binds where the premise holds.
void require(Signature& s, const char* premise, const char* clauses) {
  for (const auto& clause : split(clauses))
    s.constraints += fmt::format(" {}->{}", premise, clause);
}

void add_pools(Signature& s) {
  add(s, choice("csr"), {"page"});
  add_index(s, "page_indptr", "boundaries", "csr");
  add_index(s, "page_indices", "pages", "csr");  // stored with as many as are in use
  add_index(s, "last_page_len", "b", "csr");
  add(s, choice("kv_layout", {"native", "HND"}), {"page"});
  add(s, choice("freed", {"data", "poison"}), {"page"}).of_inputs = true;
  add(s, whole_option("pool_start", {"0", "1"}, 0, 0x1p36), {"page"}).of_inputs = true;
}

// As in flash_attn_with_kvcache, for a cache that is not paged.
void add_cache_places(Signature& s) {
  for (const std::string name : {"cache_batch_idx", "cache_leftpad"}) {
    add(s, choice(name), {"varlen=padded"});
    add_index(s, name, "b", name);
    require(s, (name + "=yes").c_str(), "page=0 grad=none");
  }
  // These go by a key's place in its row, which would then differ from its place in its sequence.
  require(s, "cache_leftpad=yes",
          "rotary_dim=0 mask=none bias=none dropout=0 tree=none topk=0 descales!=block");
}

void add_positions(Signature& s) {
  add(s, whole_option("attention_chunk", {"0", "1", "7", "16", "33", "100", "256", "64"}, 0,
                      INT32_MAX));
  add(s, choice("tree", {"none", "random", "flat"}));
  s.derived.push_back({.name = "all_heads", .axis = Axis::head, .of = "hq", .per = "hq"});
  add_input(s, {.name = "tree_positions",
                .dimensions = {"b", "tq"},
                .needs = {"tree"},
                .dtype = "int32",
                .maker = "tree_positions"});
  add_input(s, {.name = "tree_mask",
                .dimensions = {"b", "tq", "all_heads", "tk"},
                .needs = {"tree"},
                .dtype = "bool",
                .letters = "bths",
                .order = "bhts",
                .maker = "tree_mask"});
  require(s, "tree!=none", "tq<=tk causal!=top_left alibi=none");
}

void add_latent_cache(Signature& s) {
  add(s, choice("mla"));
  s.operands[2].view_of = "k";
  s.operands[2].as_view = {"mla=yes"};
  require(s, "mla=yes", "dv<=d grad=none dropout=0 v_scale=1");
}

void add_lists(Signature& s) {
  add(s, whole_option("topk", {"0", "1", "2", "5", "16", "33", "64", "128"}, 0, 1 << 20));
  add(s, whole_option("index_block", {"1", "3", "16", "32", "64"}, 1, 1 << 20), {"topk"});
  add(s, choice("topk_length"), {"topk"});
  add(s, choice("lists", {"compact", "holes"}), {"topk"}).of_inputs = true;
  add(s, choice("repeated", {"no", "twice", "once"}), {"topk"});
  add_input(s, {.name = "indices",
                .dimensions = {"b", "tq", "hkv", "topk"},
                .needs = {"topk"},
                .dtype = "int32",
                .letters = "bthd",
                .maker = "listed_keys"});
  add_input(s, {.name = "topk_length",
                .dimensions = {"b", "tq"},
                .needs = {"topk_length"},
                .dtype = "int32",
                .maker = "list_length"});
  require(s, "repeated=twice", "grad=none mask=none bias=none alibi=none dropout=0 tree=none");
}

void add_fp8(Signature& s) {
  add(s, choice("fp8_query"));
  s.operands[0].in_fp8 = {"fp8_query=yes"};
  add(s, scale_option("q", "fp8_query"));
  add(s, choice("descales", {"tensor", "head", "block"}));
  add(s, whole_option("descale_block", {"128", "1", "16", "64"}, 1, 1 << 20), {"descales=block"});
  s.derived.push_back(
      {.name = "q_blocks", .axis = Axis::token, .of = "tq", .per = "descale_block"});
  s.derived.push_back(
      {.name = "k_blocks", .axis = Axis::token, .of = "tk", .per = "descale_block"});
  for (const std::string name : {"q", "k", "v"}) {
    const bool query = name == "q";
    const std::string maker = query ? "query_descale" : "descale";
    add_input(s, {.name = name + "_descale",
                  .dimensions = {"b", "hkv"},
                  .needs = {"descales=head"},
                  .dtype = "fp32",
                  .order = "bh",
                  .maker = maker});
    add_input(s, {.name = name + "_block_descale",
                  .dimensions = {"b", query ? "q_blocks" : "k_blocks", query ? "hq" : "hkv"},
                  .needs = {"descales=block"},
                  .dtype = "fp32",
                  .letters = "bth",
                  .order = "bht",
                  .maker = maker});
  }
  require(s, "fp8_query=yes", "k.dtype=fp8 v.dtype=fp8 dropout=0");
  require(s, "descales!=tensor",
          "k.dtype=fp8 v.dtype=fp8 q_scale=1 k_scale=1 v_scale=1 mla=no mixed=0");
}

void add_append(Signature& s) {
  add(s, choice("append"));
  add(s, whole_option("rotary_dim", {"0", "16", "64", "32"}, 0, 1 << 16), {"append"});
  add(s, choice("rotary_interleaved"), {"rotary_dim"});
  add_index(s, "seqused_before", "b", "append");
  for (const Operand& cache : {s.operands[1], s.operands[2]}) {
    s.operands.push_back({.name = cache.name + "_new",
                          .dimensions = {"b", "tq", "hkv", cache.dimensions[3]},
                          .role = cache.role,
                          .needs = {"append"}});
    s.operands.push_back({.name = cache.name + "_after",
                          .dimensions = cache.dimensions,
                          .role = Role::output,
                          .needs = {"append"},
                          .cache = true,
                          .updates = cache.name});
  }
  // FlashAttention wants a row for every slot of a sequence's pages.
  s.derived.push_back({.name = "rotary_rows", .axis = Axis::token, .of = "tk", .plus = 512});
  s.derived.push_back({.name = "rotary_pairs", .of = "rotary_dim", .per = "2"});
  for (const char* name : {"rotary_cos", "rotary_sin"}) {
    add_input(s, {.name = name,
                  .dimensions = {"rotary_rows", "rotary_pairs"},
                  .needs = {"rotary_dim"},
                  .order = "td",
                  .maker = name});
  }
  require(s, "append=yes",
          "tq<=tk causal!=top_left grad=none dropout=0 tree=none mla=no freed=data "
          "fp8_query=no descales=tensor k.dtype!=fp8,q8_0,q4_0 v.dtype!=fp8,q8_0,q4_0 "
          "varlen=packed->page!=0 mixed=0 broadcast=0");
  require(s, "rotary_dim!=0", "rotary_dim%2=0 d>=rotary_dim");
}

void add_lse_gradient(Signature& s) {
  add(s, choice("lse_grad"));
  s.operands.push_back({.name = "dlse",
                        .dimensions = {"b", "tq", "hq"},
                        .role = Role::upstream,
                        .of = "lse",
                        .needs = {"lse_grad"}});
  require(s, "lse_grad=yes", "dlse.dtype=fp32");
}

}  // namespace

void add_serving(Signature& signature) {
  add_pools(signature);
  add_positions(signature);
  add_latent_cache(signature);
  add_lists(signature);
  add_fp8(signature);
  add_append(signature);
  add_lse_gradient(signature);
  add_cache_places(signature);
}

}  // namespace attncheck
