// The way from whole tensors to tiles and back.
#include "reference/softmax/evaluation.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <mutex>

#include "fixtures/parallel.hpp"
#include "fixtures/sequences.hpp"
#include "reference/softmax/slice.hpp"

namespace attncheck {
namespace {

// Tiles hold about 2^20 pairs, so that memory stays linear in the length.
int64_t tile_lines(int64_t length) { return std::clamp<int64_t>((1 << 20) / (length + 1), 8, 64); }

// Adds a term to a sum of `terms`. Rows that share a bias or a sink may err alike, so their σ add.
void accumulate(Expected& sum, int64_t i, const Scalar& term, double terms, double step) {
  sum.value.values[i] += term.value;
  sum.sigma.values[i] += std::sqrt(term.variance);
  sum.bias.values[i] =
      std::min(DBL_MAX, sum.bias.values[i] + term.bias + terms * step * std::abs(term.value));
}

// One KV head of one sequence.
struct Place {
  int64_t b;
  int64_t kv_head;
  std::vector<int64_t> tokens;  // the queries that are checked
};

class Evaluation {
 public:
  Evaluation(const Case& c, const Settings& settings, const Arrays& inputs,
             const Numerics& numerics)
      : inputs_(inputs),
        settings_(settings),
        numerics_(numerics),
        pairs_(c, settings, inputs),
        queries_(c.integer("tq")),
        sample_(c.integer("sample")),
        kv_heads_(c.integer("hkv")),
        group_(c.integer("hq") / kv_heads_) {
    for (const Operand* operand : c.operands()) {
      formats_[operand->name] = info(c.dtype(*operand)).format;
      if (operand->is_input()) continue;
      const Index shape = c.shape(*operand);
      Expected& expected = results_[operand->name];
      expected.value = expected.sigma = expected.bias = Array(shape);
      expected.coherence.assign(expected.value.rows(), 1);
      if (!operand->is_backward() && sample_ > 1) leave_unchecked(expected.bias);
    }
    results_.at("o").guess = results_.at("o").value;
    if (results_.contains("dsinks")) sink_terms_.resize(results_.at("o").value.rows());
  }

  Expectations run(int threads) && {
    const int64_t batch = std::ssize(pairs_.queries);
    const int64_t slices = batch * kv_heads_;
    const auto dbias = results_.find("dbias");
    // Rows that add to one row of dbias must do so in a fixed order.
    shares_bias_ = dbias != results_.end() && (dbias->second.value.shape[0] < batch ||
                                               dbias->second.value.shape[2] < kv_heads_ * group_);
    const bool many = slices >= 2 * int64_t{threads} && !shares_bias_;
    parallel_for(slices, many ? threads : 1, [&](int64_t i) {
      evaluate_slice(i / kv_heads_, i % kv_heads_, many ? 1 : threads);
    });
    const int64_t heads = kv_heads_ * group_;
    for (int64_t row = 0; row < std::ssize(sink_terms_); ++row) {
      accumulate(results_.at("dsinks"), row % heads, sink_terms_[row], double(batch * queries_),
                 kFp32.u());
    }
    return std::move(results_);
  }

 private:
  void leave_unchecked(Array& bias) const {
    for (int64_t i = 0; i < bias.size(); ++i) {
      const Index at = unflatten(bias.shape, i);
      if (at[1] < pairs_.queries[at[0]] && !is_sampled(at[1], queries_, sample_)) {
        bias.values[i] = INFINITY;
      }
    }
  }

  // Where row `row` of a slice's factor lies in its tensor.
  [[nodiscard]] Index locate(const Place& place, int64_t row, bool by_query) const {
    if (!by_query) return {place.b, row, place.kv_head, 0};
    const int64_t count = std::ssize(place.tokens);
    return {place.b, place.tokens[row % count], place.kv_head * group_ + row / count, 0};
  }

  [[nodiscard]] Factor gather(const std::string& name, const Place& place, bool by_query,
                              double scale = 1) const {
    if (!formats_.contains(name)) return {};
    const Array& input = inputs_.at(name);
    Matrix rows(by_query ? group_ * std::ssize(place.tokens) : pairs_.keys[place.b],
                input.shape[3]);
    for (int64_t row = 0; row < rows.rows(); ++row) {
      rows.row(row) = scale * Vector::Map(&input[locate(place, row, by_query)], rows.cols());
    }
    const bool scores = name == "q" || name == "k";
    return make_factor(std::move(rows), scale == 1 ? formats_.at(name) : kFp32, numerics_, scores,
                       scores ? settings_.operand_variance : 0);
  }

  [[nodiscard]] double cast_variance(const std::string& name) const {
    const bool cast = numerics_.cast_operands && formats_.contains(name) &&
                      formats_.at(name).digits > numerics_.work.digits;
    return cast ? variance_of(numerics_.work) : 0;
  }

  void note_overflow(const std::string& name, bool overflows) {
    if (!overflows || !results_.contains(name)) return;
    const std::lock_guard lock(mutex_);
    results_.at(name).may_overflow = true;
  }

  void scatter(const std::string& name, const Sums& sums, const Place& place, Range rows,
               bool by_query) {
    if (!results_.contains(name)) return;
    Expected& expected = results_.at(name);
    const int64_t width = sums.value.cols();
    for (int64_t i = 0; i < rows.size(); ++i) {
      const Index at = locate(place, rows.begin + i, by_query);
      Vector::Map(&expected.value[at], width) = sums.value.row(i);
      Vector::Map(&expected.sigma[at], width) = sums.variance.row(i).sqrt();
      Vector::Map(&expected.bias[at], width) = sums.bias.row(i).min(DBL_MAX);
      expected.coherence[flatten(expected.value.shape, at) / width] = sums.coherence[i];
    }
    note_overflow(name, sums.overflows);
  }

  void scatter_parameters(const QueryTile& tile, const Place& place, Range rows) {
    const Array& o = results_.at("o").value;
    note_overflow("dk", tile.delta_overflows);
    note_overflow("dbias", tile.dbias.overflows);
    note_overflow("dsinks", tile.dq.overflows);
    for (int64_t i = 0; i < rows.size(); ++i) {
      const Index at = locate(place, rows.begin + i, true);
      if (!sink_terms_.empty()) sink_terms_[flatten(o.shape, at) / o.shape[3]] = tile.dsinks[i];
      if (tile.dbias.value.size() == 0) continue;
      Expected& dbias = results_.at("dbias");
      const int64_t start = flatten(dbias.value.shape, broadcast_row(dbias.value.shape, at));
      const double terms = double(o.rows()) / double(dbias.value.rows());
      for (int64_t j = 0; j < tile.keys.size(); ++j) {
        accumulate(dbias, start + tile.keys.begin + j, element(tile.dbias, i, j), terms, kFp32.u());
      }
    }
  }

  // The mean of the values in the window: the output of a kernel that ignores the scores.
  void guess_output(const Slice& slice, const Place& place) {
    Array& guess = results_.at("o").guess;
    Matrix before = Matrix::Zero(slice.v.value.rows() + 1, guess.shape[3]);
    for (int64_t key = 0; key < slice.v.value.rows(); ++key) {
      before.row(key + 1) = before.row(key) + slice.v.value.row(key);
    }
    for (int64_t row = 0; row < std::ssize(slice.queries); ++row) {
      const Query& query = slice.queries[row];
      if (query.end == query.begin) continue;
      Vector::Map(&guess[locate(place, row, true)], before.cols()) =
          (before.row(query.end) - before.row(query.begin)) / double(query.end - query.begin);
    }
  }

  [[nodiscard]] Slice make_slice(const Place& place) const {
    Slice slice{.q = gather("q", place, true),
                .k = gather("k", place, false, settings_.k_scale),
                .v = gather("v", place, false, settings_.v_scale),
                .d_o = gather("do", place, true),
                .per_head = std::ssize(place.tokens),
                .scale = settings_.scale,
                .dropout = settings_.dropout,
                .fixed_shift = numerics_.fixed_shift ? settings_.fixed_shift : -INFINITY,
                .scoring = {.softcap = settings_.softcap,
                            .bias_variance = cast_variance("bias"),
                            .sink_variance = cast_variance("sinks"),
                            .numerics = numerics_},
                .wants_dbias = results_.contains("dbias"),
                .stored = numerics_.weights ? numerics_.work : formats_.at("o")};
    slice.q_lengths = length_errors(slice.q, settings_.unit_width, numerics_);
    slice.k_lengths = length_errors(slice.k, settings_.unit_width, numerics_);
    slice.states.resize(group_ * slice.per_head);
    for (int64_t row = 0; row < group_ * slice.per_head; ++row) {
      const Index at = locate(place, row, true);
      slice.queries.push_back(pairs_.query(at[0], at[1], at[2]));
    }
    return slice;
  }

  void evaluate_slice(int64_t b, int64_t kv_head, int threads) {
    Place place{.b = b, .kv_head = kv_head};
    for (int64_t i = 0; i < pairs_.queries[b]; ++i) {
      if (is_sampled(i, queries_, sample_)) place.tokens.push_back(i);
    }
    const int64_t count = std::ssize(place.tokens);
    if (count == 0) return;
    Slice slice = make_slice(place);
    guess_output(slice, place);

    const int64_t keys = pairs_.keys[b];
    const int64_t lines = tile_lines(keys);
    const int64_t tiles = (count + lines - 1) / lines;
    const int64_t in_turn = shares_bias_ ? group_ : 1;
    parallel_for(group_ / in_turn * tiles, threads, [&](int64_t task) {
      for (int64_t head = task / tiles; head < task / tiles + in_turn; ++head) {
        const int64_t first = task % tiles * lines;
        const Range rows{.begin = head * count + first,
                         .end = head * count + std::min(first + lines, count)};
        const QueryTile tile = query_tile(slice, rows);
        scatter("o", tile.o, place, rows, true);
        scatter("lse", tile.lse, place, rows, true);
        scatter("dq", tile.dq, place, rows, true);
        scatter_parameters(tile, place, rows);
      }
    });
    if (!results_.contains("dk") && !results_.contains("dv")) return;

    const int64_t key_lines = tile_lines(group_ * count);
    parallel_for((keys + key_lines - 1) / key_lines, threads, [&](int64_t task) {
      const Range own{.begin = task * key_lines, .end = std::min((task + 1) * key_lines, keys)};
      const KeyTile tile = key_tile(slice, own);
      scatter("dk", tile.dk, place, own, false);
      scatter("dv", tile.dv, place, own, false);
    });
  }

  const Arrays& inputs_;
  Settings settings_;
  Numerics numerics_;
  Pairs pairs_;
  int64_t queries_;
  int64_t sample_;
  int64_t kv_heads_;
  int64_t group_;
  bool shares_bias_ = false;
  std::map<std::string, Format> formats_;
  std::vector<Scalar> sink_terms_;  // one for each row of O
  Expectations results_;
  std::mutex mutex_;
};

}  // namespace

Expectations evaluate_softmax(const Case& c, const Settings& settings, const Arrays& inputs,
                              const Numerics& numerics, int threads) {
  return Evaluation(c, settings, inputs, numerics).run(threads);
}

// A pair costs as much as 64 channels, a token as 32 pairs, and an element of a bias as a pair.
double softmax_work(const Case& c) {
  const double queries = std::ceil(c.real("tq") / c.real("sample"));
  const double tokens = c.real("hq") * c.real("tq") + c.real("hkv") * c.real("tk");
  const double width = (c.real("d") + c.real("dv")) / 2;
  double work =
      c.real("b") * (c.real("hq") * queries * c.real("tk") * (width + 64) + 32 * tokens * width);
  for (const char* name : {"mask", "bias"}) {
    if (c.text(name) == "none") continue;
    const Index shape = c.shape(c.operand(name));
    work += (c.text(name) == "causal" ? 1 : 64) * double(shape[0] * shape[2]) *
            double(shape[1] * shape[3]);
  }
  return work;
}

std::vector<int64_t> softmax_future(const Case& c, const Settings& settings, const Operand& operand,
                                    int64_t query) {
  const auto queries = sequence_lengths(c, "tq");
  auto firsts = sequence_lengths(c, "tk");
  for (size_t b = 0; b < firsts.size(); ++b) {
    const int64_t position = query + (settings.top_left ? 0 : firsts[b] - queries[b]);
    firsts[b] = operand.role == Role::query
                    ? query
                    : std::clamp<int64_t>(position + settings.right, 0, firsts[b]);
  }
  return firsts;
}

}  // namespace attncheck
