// The CPU back end reads Q, K and V where they are. Everything else is copied into a buffer of
// ggml's, between guard bands, and back.
#include "kernels/ggml/graph.hpp"

#include <algorithm>
#include <stdexcept>

namespace attncheck::ggml {
namespace {

constexpr size_t kContextBytes = 1 << 20;
constexpr size_t kAlignment = 256;
constexpr size_t kGuard = 1 << 16;
constexpr uint8_t kPoison = 0xff;      // a NaN in every type
constexpr int kPrecisionF32 = 10;      // GGML_PREC_F32
constexpr int kAllocationFailed = -2;  // GGML_STATUS_ALLOC_FAILED

void set_f32_precision(const Library& ggml, Tensor* attention) {
  if (ggml.prec_set_acc == nullptr) return ggml.flash_attn_ext_set_prec(attention, kPrecisionF32);
  if (!ggml.prec_set_acc(attention, kPrecisionF32)) {
    throw std::runtime_error(
        "ggml_prec_set_acc declines GGML_PREC_F32; ATTNCHECK_GGML_PREC=default checks this build "
        "without it");
  }
}

// Empty, or what went wrong.
std::string compute(const Library& ggml, ComputeGraph* graph) try {
  const int status = ggml.backend_graph_compute(ggml.backend, graph);
  if (status == kAllocationFailed) throw std::bad_alloc();
  return status == 0 ? ""
                     : "ggml_backend_graph_compute returned the status " + std::to_string(status);
} catch (const std::bad_alloc&) {
  throw;
} catch (const std::exception& error) {
  return std::string("ggml_backend_graph_compute threw: ") + error.what();
}

// Calls copy(offset, size). Gaps go along, with their poison, unless they are vast.
template <class Copy>
void each_piece(const Strided& x, Copy copy) {
  if (x.span() == 0) return;
  if (x.span() <= x.rows() * x.nb[0] + (64 << 20)) return copy(0, x.span());
  for (int64_t row = 0; row < x.rows(); ++row) {
    const int64_t plane = row / x.ne[1];
    copy(row % x.ne[1] * x.nb[1] + plane % x.ne[2] * x.nb[2] + plane / x.ne[2] * x.nb[3], x.nb[0]);
  }
}

}  // namespace

int64_t Strided::span() const {
  if (rows() == 0 || nb[0] == 0) return 0;
  return nb[0] + (ne[1] - 1) * nb[1] + (ne[2] - 1) * nb[2] + (ne[3] - 1) * nb[3];
}

Strided dense(const char* name, const char* dtype, void* data, std::array<int64_t, 4> ne,
              int64_t element_bytes) {
  const int64_t row = ne[0] * element_bytes;
  return {.name = name,
          .dtype = dtype,
          .data = static_cast<std::byte*>(data),
          .ne = ne,
          .nb = {row, row, row * ne[1], row * ne[1] * ne[2]}};
}

Graph::Graph(const Library& library, const Attention& a)
    : ggml_(library),
      context_(library.init({.mem_size = kContextBytes, .no_alloc = true}), library.free) {
  Tensor* q = add_input(a.q);
  Tensor* k = add_input(a.k);
  Tensor* v = add_input(a.v);
  Tensor* mask = a.mask ? add_input(*a.mask) : nullptr;
  result_ = ggml_.flash_attn_ext(context_.get(), q, k, v, mask, a.scale, a.max_bias, a.softcap);
  if (a.sinks) ggml_.flash_attn_ext_add_sinks(result_, add_input(*a.sinks));
  if (a.f32_precision) set_f32_precision(ggml_, result_);
  placed_.push_back({.host = a.o, .offset = kGuard, .owner = result_});
}

Tensor* Graph::add_input(const Strided& host) {
  Placed x{.host = host, .in_place = host.guarded && ggml_.on_host};
  x.offset = x.in_place ? 0 : kGuard;
  if (host.guarded) x.offset += reinterpret_cast<uintptr_t>(host.data) % kAlignment;
  // ggml wants room for a dense tensor behind any view, a broadcast one too.
  const size_t bytes = x.offset + std::max(host.span(), host.rows() * host.nb[0]) + kGuard;
  const int type = ggml_.types.at(host.dtype);
  const int64_t blocks = bytes / ggml_.type_size(type) + 1;
  x.owner = ggml_.new_tensor_1d(context_.get(), type, blocks * ggml_.blck_size(type));
  x.view = ggml_.view_4d(context_.get(), x.owner, host.ne[0], host.ne[1], host.ne[2], host.ne[3],
                         host.nb[1], host.nb[2], host.nb[3], x.offset);
  return placed_.emplace_back(x).view;
}

bool Graph::is_supported() const { return ggml_.backend_supports_op(ggml_.backend, result_); }

void Graph::allocate(Placed& x) {
  // A back end may ask for scratch space behind a tensor.
  const size_t own = ggml_.backend_buft_get_alloc_size(
      ggml_.backend_get_default_buffer_type(ggml_.backend), x.owner);
  const size_t start = x.view != nullptr ? 0 : x.offset;
  x.size = x.in_place ? own : start + own + kGuard;
  x.buffer = {x.in_place ? ggml_.backend_cpu_buffer_from_ptr(x.host.data - x.offset, x.size)
                         : ggml_.backend_alloc_buffer(ggml_.backend, x.size),
              ggml_.backend_buffer_free};
  if (!x.buffer) throw std::bad_alloc();
  if (!x.in_place) ggml_.backend_buffer_clear(x.buffer.get(), kPoison);
  auto* base = static_cast<std::byte*>(ggml_.backend_buffer_get_base(x.buffer.get()));
  ggml_.backend_tensor_alloc(x.buffer.get(), x.owner, base + start);
  if (x.view != nullptr) ggml_.backend_view_init(x.view);
  if (x.in_place) return;
  x.bytes = ggml_.new_tensor_1d(context_.get(), ggml_.types.at("bytes"), x.size);
  ggml_.backend_tensor_alloc(x.buffer.get(), x.bytes, base);
  each_piece(x.host, [&](size_t at, size_t size) {
    ggml_.backend_tensor_set(x.bytes, x.host.data + at, x.offset + at, size);
  });
}

bool Graph::guards_hold(const Placed& x) const {
  const size_t end = x.view != nullptr ? x.offset + x.host.span() : x.size - kGuard;
  std::vector<uint8_t> guards(2 * kGuard);
  ggml_.backend_tensor_get(x.bytes, guards.data(), x.offset - kGuard, kGuard);
  ggml_.backend_tensor_get(x.bytes, guards.data() + kGuard, end, kGuard);
  return std::ranges::all_of(guards, [](uint8_t byte) { return byte == kPoison; });
}

std::string Graph::run() {
  for (Placed& x : placed_) allocate(x);
  ComputeGraph* graph = ggml_.new_graph(context_.get());
  ggml_.build_forward_expand(graph, result_);
  if (std::string error = compute(ggml_, graph); !error.empty()) return error;
  for (const Placed& x : placed_) {
    if (x.in_place) continue;
    if (!guards_hold(x)) return std::string("ggml wrote outside of ") + x.host.name;
    // Q, K and V return too, so that a write to one of them is found.
    if (x.view != nullptr && !x.host.guarded) continue;
    each_piece(x.host, [&](size_t at, size_t size) {
      ggml_.backend_tensor_get(x.bytes, x.host.data + at, x.offset + at, size);
    });
  }
  return "";
}

}  // namespace attncheck::ggml
