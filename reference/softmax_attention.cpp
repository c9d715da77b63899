// The operator softmax_attention: its signature, and the way from whole tensors to tiles and back.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <mutex>

#include "fixtures/inputs.hpp"
#include "fixtures/parallel.hpp"
#include "reference/operator.hpp"
#include "reference/softmax_slice.hpp"

namespace attncheck {
namespace {

// Not a key of case lines: `mistakes` sets it to move the causal diagonal.
const std::string kDiagonalShift = "diagonal_shift";

double scale(const Case& c) {
  return c.text("scale") == "default" ? 1 / std::sqrt(c.real("d")) : c.real("scale");
}

double number(const Case& c, const Option& option) { return option.name == "scale" ? scale(c) : 0; }

// Query i sees the keys up to i + diagonal.
int64_t diagonal(const Case& c) {
  const std::string causal = c.text("causal");
  if (causal == "none") return c.integer("tk");
  const int64_t shift = c.keys.contains(kDiagonalShift) ? c.integer(kDiagonalShift) : 0;
  return shift + (causal == "bottom_right" ? c.integer("tk") - c.integer("tq") : 0);
}

// Tiles hold about 2^20 pairs, so that memory stays linear in the length.
int64_t tile_lines(int64_t length) { return std::clamp<int64_t>((1 << 20) / (length + 1), 8, 64); }

class Evaluation {
 public:
  Evaluation(const Case& c, const Arrays& inputs, const Numerics& numerics)
      : inputs_(inputs),
        numerics_(numerics),
        keys_(c.integer("tk")),
        kv_heads_(c.integer("hkv")),
        group_(c.integer("hq") / kv_heads_),
        scale_(scale(c)) {
    const int64_t count = c.integer("b") > 0 ? c.integer("tq") : 0;
    const int64_t sample = c.integer("sample");
    const int64_t offset = diagonal(c);
    for (int64_t i = 0; i < count; ++i) {
      if (!is_sampled(i, count, sample)) continue;
      queries_.push_back(i);
      visible_.push_back({.begin = 0, .end = std::clamp<int64_t>(i + offset + 1, 0, keys_)});
    }
    for (const Operand* operand : c.operands()) {
      formats_[operand->name] = info(c.dtype(*operand)).format;
      if (operand->is_input()) continue;
      const Index shape = c.shape(*operand);
      Expected& expected = results_[operand->name];
      expected.value = expected.sigma = Array(shape);
      expected.bias = Array(shape, operand->is_backward() ? 0 : INFINITY);
      expected.coherence.assign(expected.value.rows(), 1);
    }
    results_.at("o").guess = results_.at("o").value;
  }

  Expectations run(int64_t batch, int threads) && {
    const int64_t slices = batch * kv_heads_;
    const bool many = slices >= 2 * int64_t{threads};
    parallel_for(slices, many ? threads : 1, [&](int64_t i) {
      evaluate_slice(i / kv_heads_, i % kv_heads_, many ? 1 : threads);
    });
    // Δ carries whatever overflowed in O into dK.
    if (results_.contains("dk")) results_.at("dk").may_overflow |= results_.at("o").may_overflow;
    return std::move(results_);
  }

 private:
  // Where row `row` of a slice's factor lies in its tensor.
  [[nodiscard]] Index locate(int64_t b, int64_t kv_head, int64_t row, bool by_query) const {
    if (!by_query) return {b, row, kv_head, 0};
    const int64_t count = std::ssize(queries_);
    return {b, queries_[row % count], kv_head * group_ + row / count, 0};
  }

  [[nodiscard]] Factor gather(const std::string& name, int64_t b, int64_t kv_head,
                              bool by_query) const {
    if (!inputs_.contains(name)) return {};
    const Array& input = inputs_.at(name);
    Matrix rows(by_query ? group_ * std::ssize(queries_) : keys_, input.shape[3]);
    for (int64_t row = 0; row < rows.rows(); ++row) {
      rows.row(row) = Vector::Map(&input[locate(b, kv_head, row, by_query)], rows.cols());
    }
    return make_factor(std::move(rows), formats_.at(name), numerics_, name == "q" || name == "k");
  }

  void scatter(const std::string& name, const Sums& sums, int64_t b, int64_t kv_head, Range rows,
               bool by_query) {
    if (!results_.contains(name)) return;
    Expected& expected = results_.at(name);
    const int64_t width = sums.value.cols();
    for (int64_t i = 0; i < rows.size(); ++i) {
      const Index at = locate(b, kv_head, rows.begin + i, by_query);
      Vector::Map(&expected.value[at], width) = sums.value.row(i);
      Vector::Map(&expected.sigma[at], width) = sums.variance.row(i).sqrt();
      Vector::Map(&expected.bias[at], width) = sums.bias.row(i).min(DBL_MAX);
      expected.coherence[flatten(expected.value.shape, at) / width] = sums.coherence[i];
    }
    if (sums.overflows) {
      const std::lock_guard lock(mutex_);
      expected.may_overflow = true;
    }
  }

  // The mean of the visible values: the output of a kernel that ignores the scores.
  void guess_output(const Slice& slice, int64_t b, int64_t kv_head) {
    Array& guess = results_.at("o").guess;
    const int64_t count = std::ssize(queries_);
    Vector sum = Vector::Zero(guess.shape[3]);
    for (int64_t i = 0, key = 0; i < count; ++i) {
      for (; key < visible_[i].end; ++key) sum += slice.v.value.row(key).transpose();
      for (int64_t head = 0; head < group_ && key > 0; ++head) {
        Vector::Map(&guess[locate(b, kv_head, head * count + i, true)], sum.size()) = sum / key;
      }
    }
  }

  void evaluate_slice(int64_t b, int64_t kv_head, int threads) {
    const int64_t count = std::ssize(queries_);
    if (count == 0) return;
    const Format& output = formats_.at("o");
    Slice slice{.q = gather("q", b, kv_head, true),
                .k = gather("k", b, kv_head, false),
                .v = gather("v", b, kv_head, false),
                .d_o = gather("do", b, kv_head, true),
                .visible = visible_,
                .scale = scale_,
                .stored = numerics_.weights ? numerics_.work : output,
                .numerics = numerics_,
                .queries = std::vector<QueryState>(group_ * count)};
    guess_output(slice, b, kv_head);

    const int64_t lines = tile_lines(keys_);
    const int64_t tiles = (count + lines - 1) / lines;
    parallel_for(group_ * tiles, threads, [&](int64_t task) {
      const int64_t start = task / tiles * count;
      const int64_t first = task % tiles * lines;
      const Range rows{.begin = start + first, .end = start + std::min(first + lines, count)};
      const QueryTile tile = query_tile(slice, rows);
      scatter("o", tile.o, b, kv_head, rows, true);
      scatter("lse", tile.lse, b, kv_head, rows, true);
      scatter("dq", tile.dq, b, kv_head, rows, true);
    });
    if (!results_.contains("dk") && !results_.contains("dv")) return;

    const int64_t key_lines = tile_lines(group_ * count);
    parallel_for((keys_ + key_lines - 1) / key_lines, threads, [&](int64_t task) {
      const Range keys{.begin = task * key_lines, .end = std::min((task + 1) * key_lines, keys_)};
      const KeyTile tile = key_tile(slice, keys);
      scatter("dk", tile.dk, b, kv_head, keys, false);
      scatter("dv", tile.dv, b, kv_head, keys, false);
    });
  }

  const Arrays& inputs_;
  Numerics numerics_;
  int64_t keys_;
  int64_t kv_heads_;
  int64_t group_;
  double scale_;
  std::vector<int64_t> queries_;  // those that are checked
  std::vector<Range> visible_;    // for each of them
  std::map<std::string, Format> formats_;
  Expectations results_;
  std::mutex mutex_;
};

Expectations evaluate(const Case& c, const Arrays& inputs, const Numerics& numerics, int threads) {
  return Evaluation(c, inputs, numerics).run(c.integer("b"), threads);
}

// A pair costs as much as 64 channels, and so does a token as much as 32 pairs.
double work(const Case& c) {
  const double queries = std::ceil(c.real("tq") / c.real("sample"));
  const double tokens = c.real("hq") * c.real("tq") + c.real("hkv") * c.real("tk");
  const double width = (c.real("d") + c.real("dv")) / 2;
  return c.real("b") * (c.real("hq") * queries * c.real("tk") * (width + 64) + 32 * tokens * width);
}

int64_t future(const Case& c, const Operand& operand, int64_t query) {
  const bool by_query = operand.dimensions[1] == "tq";
  return by_query ? query : std::clamp<int64_t>(query + diagonal(c), 0, c.integer("tk"));
}

std::vector<Mistake> mistakes(const Case& c) {
  std::vector<Mistake> all;
  for (const char* causal : {"none", "bottom_right", "top_left"}) {
    if (causal != c.text("causal")) {
      all.push_back({"causal=" + std::string(causal), c.with("causal", causal)});
    }
  }
  if (c.text("causal") != "none") {
    all.push_back({"a causal diagonal that shows one key too many", c.with(kDiagonalShift, 1)});
    all.push_back({"a causal diagonal that hides one key too many", c.with(kDiagonalShift, -1)});
  }
  if (c.text("scale") != "default") all.push_back({"scale=default", c.without("scale")});
  if (c.text("scale") != "1") all.push_back({"scale=1", c.with("scale", 1)});
  return all;
}

}  // namespace

const Operator& softmax_attention() {
  const std::vector<std::string> q{"b", "tq", "hq", "d"};
  const std::vector<std::string> k{"b", "tk", "hkv", "d"};
  const std::vector<std::string> v{"b", "tk", "hkv", "dv"};
  const std::vector<std::string> o{"b", "tq", "hq", "dv"};
  static const Operator op{
      .signature = {.name = "softmax_attention",
                    .dimensions = {{"b", Axis::batch, "1"},
                                   {"hq", Axis::head, "1"},
                                   {"hkv", Axis::head, "hq"},
                                   {"tq", Axis::token, ""},
                                   {"tk", Axis::token, "tq"},
                                   {"d", Axis::channel, ""},
                                   {"dv", Axis::channel, "d"}},
                    .options = {{"causal", {"none", "bottom_right", "top_left"}},
                                {"scale", {"default", "1", "0.3", "0.03", "0", "-0.2"}, true}},
                    .operands = {{"q", q, Role::query},
                                 {"k", k, Role::key},
                                 {"v", v, Role::value},
                                 {"o", o, Role::output},
                                 {"lse", {"b", "tq", "hq"}, Role::statistic},
                                 {"do", o, Role::upstream, "o"},
                                 {"dq", q, Role::gradient, "q"},
                                 {"dk", k, Role::gradient, "k"},
                                 {"dv", v, Role::gradient, "v"}},
                    .constraints = "hq%hkv=0"},
      .evaluate = evaluate,
      .number = number,
      .work = work,
      .future = future,
      .mistakes = mistakes};
  return op;
}

}  // namespace attncheck
