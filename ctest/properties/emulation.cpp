// Softmax attention in plain fp32 loops, which can round wherever a real kernel might.
#include "ctest/properties/emulation.hpp"

#include <algorithm>
#include <cmath>

#include "fixtures/placement.hpp"

namespace attncheck::test {
namespace {

using Floats = std::vector<float>;

Placement placement_of(const DLTensor& t) {
  Placement p{.dtype = t.dtype.bits == 32          ? DType::fp32
                       : t.dtype.code == kDLBfloat ? DType::bf16
                                                   : DType::fp16,
              .shape = {1, 1, 1, 1},
              .strides = {1, 1, 1, 1}};
  std::copy_n(t.shape, t.ndim, p.shape.begin());
  std::copy_n(t.strides, t.ndim, p.strides.begin());
  return p;
}

float cut(const Format& format, float x) { return std::trunc(x / format.ulp(x)) * format.ulp(x); }

class Emulation {
 public:
  Emulation(const attncheck_call& call, const Style& style)
      : call_(call),
        style_(style),
        work_(style.tf32   ? kTf32
              : style.bf16 ? kBf16
                           : info(placement_of(*find("q")).dtype).format),
        scale_(attncheck_find_option(&call, "scale")->number),
        q_(load("q")),
        k_(load("k")),
        v_(load("v")),
        d_o_(load("do")),
        o_({q_.shape[0], q_.shape[1], q_.shape[2], v_.shape[3]}),
        lse_({q_.shape[0], q_.shape[1], q_.shape[2], 1}),
        dq_(q_.shape),
        dk_(k_.shape),
        dv_(v_.shape) {}

  void run() {
    for (int64_t b = 0; b < q_.shape[0]; ++b) {
      for (int64_t h = 0; h < q_.shape[2]; ++h) run_head(b, h, h / (q_.shape[2] / k_.shape[2]));
    }
    for (double& x : dk_.values) x *= style_.dk_factor;
    for (const auto& [name, array] :
         {std::pair{"o", &o_}, {"lse", &lse_}, {"dq", &dq_}, {"dk", &dk_}, {"dv", &dv_}}) {
      store(name, *array);
    }
  }

 private:
  [[nodiscard]] const DLTensor* find(const char* name) const {
    return attncheck_find_tensor(&call_, name);
  }

  [[nodiscard]] float narrow(bool wanted, float x) const {
    return !wanted ? x : style_.tf32 ? cut(work_, x) : float(work_.round(x));
  }

  Array load(const char* name) const {
    if (!find(name)) return {};
    Array array = placement_of(*find(name)).load(static_cast<const std::byte*>(find(name)->data));
    for (double& x : array.values) x = narrow(style_.tf32 || style_.bf16, x);
    return array;
  }

  void store(const std::string& name, Array& array) const {
    const DLTensor* tensor = find(name.c_str());
    if (!tensor) return;
    const Placement p = placement_of(*tensor);
    const Format& format = info(p.dtype).format;
    for (int64_t i = 0; i < array.size(); ++i) {
      double& x = array.values[i];
      x = name == "o" && style_.truncated_output ? cut(format, x) : format.round(x);
      if (name == "o" && unflatten(array.shape, i)[1] >= array.shape[1] - style_.unwritten_rows)
        x = unwritten();
    }
    p.store(array, static_cast<std::byte*>(tensor->data));
  }

  // sum += weight · row, as term number `term` of that sum.
  void add(float* sum, float weight, const double* row, int64_t width, int64_t term) const {
    const bool rounds = style_.sum_interval > 0 && (term + 1) % style_.sum_interval == 0;
    for (int64_t x = 0; x < width; ++x) sum[x] = narrow(rounds, sum[x] + weight * float(row[x]));
  }

  static float dot(const Floats& a, const double* b) {
    float sum = 0;
    for (size_t x = 0; x < a.size(); ++x) sum += a[x] * float(b[x]);
    return sum;
  }

  [[nodiscard]] float exponential(float x) const {
    const float wobble = style_.polynomial_exp && x > -100 ? 1e-4F * std::sin(18.13F * x) : 0;
    return std::exp(x) * (1 + wobble);
  }

  [[nodiscard]] int64_t visible_keys(int64_t i) const {
    const std::string causal = attncheck_find_option(&call_, "causal")->text;
    const int64_t keys = k_.shape[1];
    const int64_t diagonal = causal == "none"       ? 2 * keys
                             : causal == "top_left" ? 0
                                                    : keys - q_.shape[1];
    const int64_t kept = keys > 1 ? keys - style_.dropped_keys : keys;
    return std::clamp<int64_t>(i + 1 + diagonal + style_.diagonal_shift, 0, kept);
  }

  [[nodiscard]] Floats scores(const Index& query, int64_t kv) const {
    Floats q(&q_[query], &q_[query] + q_.shape[3]);
    for (float& x : q) x = style_.scaled_query ? narrow(true, x * scale_) : x;
    Floats s(visible_keys(query[1]));
    for (int64_t j = 0; j < std::ssize(s); ++j) {
      s[j] = narrow(style_.scores, dot(q, &k_[{query[0], j, kv, 0}]));
      if (!style_.scaled_query) s[j] = narrow(style_.scores, s[j] * scale_);
    }
    return s;
  }

  // With `partials`, each 96 keys are normalised and rounded on their own, as in split-KV decoding.
  void forward_row(const Index& query, int64_t kv, const Floats& s) {
    const int64_t width = v_.shape[3];
    const int64_t split = style_.partials ? 96 : std::ssize(s);
    const float top = s.empty() ? 0 : *std::ranges::max_element(s);
    Floats total(width);
    float denominator = 0;
    for (int64_t start = 0; start < std::ssize(s); start += split) {
      Floats part(width);
      float sum = 0;
      for (int64_t j = start; j < std::min(start + split, std::ssize(s)); ++j) {
        const float p = exponential(s[j] - top);
        sum = narrow(style_.sum_interval == 1, sum + narrow(style_.rounded_sum, p));
        add(part.data(), narrow(style_.weights, p), &v_[{query[0], j, kv, 0}], width, j);
      }
      for (int64_t x = 0; x < width && sum > 0; ++x)
        total[x] += style_.partials ? narrow(true, part[x] / sum) * sum : part[x];
      denominator += sum;
    }
    for (int64_t x = 0; x < width && !s.empty(); ++x) (&o_[query])[x] = total[x] / denominator;
    lse_[query] = top + std::log(denominator);
  }

  void run_head(int64_t b, int64_t h, int64_t kv) {
    const int64_t d = q_.shape[3];
    const int64_t width = v_.shape[3];
    const Format& stored = info(placement_of(*find("o")).dtype).format;
    Floats dk(k_.shape[1] * d);
    Floats dv(k_.shape[1] * width);
    for (int64_t i = 0; i < q_.shape[1]; ++i) {
      const Index query{b, i, h, 0};
      const Floats s = scores(query, kv);
      forward_row(query, kv, s);
      if (!find("do")) continue;
      const Floats d_o(&d_o_[query], &d_o_[query] + width);
      float delta = 0;
      for (int64_t x = 0; x < width; ++x) delta += d_o[x] * float(stored.round((&o_[query])[x]));
      Floats dq(d);
      for (int64_t j = 0; j < std::ssize(s); ++j) {
        const float p = narrow(style_.weights, exponential(s[j] - float(lse_[query])));
        const float dp = narrow(style_.scores, dot(d_o, &v_[{b, j, kv, 0}]));
        const float ds = narrow(style_.weights, p * (dp - delta) * scale_);
        add(dq.data(), ds, &k_[{b, j, kv, 0}], d, j);
        add(&dk[j * d], ds, &q_[query], d, i);
        add(&dv[j * width], p, &d_o_[query], width, i);
      }
      std::ranges::copy(dq, &dq_[query]);
    }
    for (const auto& [sum, head] : {std::pair{&dk_, &dk}, {&dv_, &dv}}) {
      for (int64_t i = 0; i < std::ssize(*head); ++i) {
        (*sum)[{b, i / sum->shape[3], kv, i % sum->shape[3]}] +=
            narrow(style_.partials, (*head)[i]);
      }
    }
  }

  const attncheck_call& call_;
  Style style_;
  Format work_;
  float scale_;
  Array q_, k_, v_, d_o_, o_, lse_, dq_, dk_, dv_;
};

}  // namespace

void emulate(const attncheck_call& call, const Style& style) { Emulation(call, style).run(); }

attncheck_kernel describe(const char* name, const char* profile, const char* domain,
                          const char* (*forward)(const attncheck_call*)) {
  return {.version = ATTNCHECK_INTERFACE_VERSION,
          .name = name,
          .op = "softmax_attention",
          .device = "host",
          .profile = profile,
          .domain = domain,
          .forward = forward,
          .backward = [](const attncheck_call*) -> const char* { return nullptr; }};
}

}  // namespace attncheck::test
