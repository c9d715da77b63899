// What each back end declares, and the way from a call to ggml's arguments.
#include "kernels/ggml/adapter.hpp"

#include <cmath>
#include <stdexcept>

#include "kernels/ggml/graph.hpp"
#include "kernels/ggml/mask.hpp"

namespace attncheck::ggml {
namespace {

// `dtype` is left to K and V.
constexpr const char* kDomain =
    "q.dtype=fp32 o.dtype=fp32 grad=none unit_stride=1 o.layout=native,bthd unused=data "
    "bias!=none->bias.dtype=fp16 sinks=yes->sinks.dtype=fp32 alibi!=random "
    "alibi!=none->alibi_slopes.dtype=fp32 alibi!=none->bias=none alibi!=none->tq<=2049 "
    "alibi!=none->tk<=2049";
constexpr const char* kCudaDomain =
    " d=40,64,72,80,96,112,128,192,256,512 d!=192->dv=d d=192->dv=128";

struct State {
  Library library;
  bool f32_precision;
  std::string domain;
  std::string error;
};

State state;

// From [b, t, h, d] to ggml's [b, h, t, d].
Strided input(const attncheck_call* call, const char* name, const char* channels) {
  const DLTensor& x = *attncheck_find_tensor(call, name);
  const int64_t bytes = x.dtype.bits / 8;
  return {
      .name = name,
      .dtype = dtype(call, name),
      .data = static_cast<std::byte*>(x.data),
      .ne = {whole(call, channels), x.shape[1], x.shape[2], x.shape[0]},
      .nb = {x.shape[3] * bytes, x.strides[1] * bytes, x.strides[2] * bytes, x.strides[0] * bytes},
      .guarded = true};
}

// Without the data of the mask and the sinks.
Attention describe(const attncheck_call* call) {
  const DLTensor& o = *attncheck_find_tensor(call, "o");
  Attention a{.q = input(call, "q", "d"),
              .k = input(call, "k", "d"),
              .v = input(call, "v", "dv"),
              .o = dense("o", "fp32", o.data, {o.shape[3], o.shape[2], o.shape[1], o.shape[0]}, 4),
              .scale = static_cast<float>(number(call, "scale")),
              .max_bias = text(call, "alibi") == "none" ? 0.0F : 8.0F,
              .softcap = static_cast<float>(number(call, "softcap")),
              .f32_precision = state.f32_precision};
  if (needs_mask(call)) {
    a.mask = dense("mask", "fp16", nullptr, mask_shape(call, state.library.mask_row_multiple), 2);
  }
  if (text(call, "sinks") == "yes") {
    a.sinks = dense("sinks", "fp32", nullptr, {whole(call, "hq"), 1, 1, 1}, 4);
  }
  return a;
}

bool is_dense(const DLTensor& x) {
  int64_t stride = 1;
  bool in_order = true;
  for (int axis = x.ndim - 1; axis >= 0; stride *= x.shape[axis--]) {
    in_order &= x.shape[axis] == 1 || x.strides[axis] == stride;
  }
  return in_order || stride == 0;
}

const char* supports(const attncheck_call* call) {
  if (attncheck_find_tensor(call, "do")) return "ggml_flash_attn_ext has no backward pass";
  for (const char* name : {"q", "o", "sinks"}) {
    if (attncheck_find_tensor(call, name) && dtype(call, name) != std::string_view("fp32")) {
      return "ggml's Q, sinks and result are fp32: add q.dtype=fp32 o.dtype=fp32";
    }
  }
  for (const char* name : {"q", "k", "v"}) {
    const DLTensor& x = *attncheck_find_tensor(call, name);
    if (x.shape[3] > 1 && x.strides[3] != 1) return "ggml's rows are contiguous";
  }
  if (!is_dense(*attncheck_find_tensor(call, "o"))) return "ggml's result is a dense [b, t, h, dv]";
  if (!state.library.on_host && whole(call, "d") == 576) {
    return "at d=576 ggml's CUDA kernel takes V to be a view of K";
  }
  if (const char* reason = mask_refusal(call)) return reason;
  const bool supported = Graph(state.library, describe(call)).is_supported();
  return supported ? nullptr : "ggml_backend_supports_op says no";
}

const char* forward(const attncheck_call* call) {
  Attention a = describe(call);
  std::vector<Half> mask;
  if (a.mask) {
    mask = make_mask(call, a.mask->ne);
    a.mask->data = reinterpret_cast<std::byte*>(mask.data());
  }
  std::vector<float> sinks;
  if (a.sinks) {
    const DLTensor& given = *attncheck_find_tensor(call, "sinks");
    for (int64_t h = 0; h < a.sinks->ne[0]; ++h) sinks.push_back(element<float>(given, {h}));
    a.sinks->data = reinterpret_cast<std::byte*>(sinks.data());
  }
  state.error = Graph(state.library, a).run();
  return state.error.empty() ? nullptr : state.error.c_str();
}

const char* profile(const Request& request) {
  if (!request.cuda) return "fp32+cast_query+q8_query+fp16_value_sums";
  return request.f32_precision ? "unfused+fp16_operands+q8_query+fp16_value_sums"
                               : "unfused+fp16_operands+q8_query+half_sums";
}

}  // namespace

Adapter open_adapter(const Request& request) {
  state = {.library = open_library(request.folder, request.cuda ? "cuda" : "cpu"),
           .f32_precision = request.f32_precision,
           .domain = std::string(kDomain) + (request.cuda ? kCudaDomain : "")};
  if (request.f32_precision && !state.library.prec_set_acc &&
      !state.library.flash_attn_ext_set_prec) {
    throw std::runtime_error(
        "this build has neither ggml_prec_set_acc nor ggml_flash_attn_ext_set_prec; "
        "ATTNCHECK_GGML_PREC=default checks it at its default precision");
  }
  static const attncheck_kernel kernel{
      .version = ATTNCHECK_INTERFACE_VERSION,
      .name = request.cuda ? "ggml:cuda" : "ggml:cpu",
      .summary = "ggml_flash_attn_ext",
      .op = "softmax_attention",
      .device = request.cuda ? "cuda" : "host",
      .profile = profile(request),
      .domain = state.domain.c_str(),
      .options = "window_left window_right softcap alibi sinks mask bias varlen q8_0 q4_0",
      .conventions = "lse=none",
      .deterministic = "o",
      .supports = supports,
      .forward = forward};
  Adapter adapter{
      .kernel = &kernel, .device = state.library.device, .versions = state.library.versions};
  adapter.versions["ggml_prec"] = request.f32_precision ? "f32" : "default";
  return adapter;
}

}  // namespace attncheck::ggml
