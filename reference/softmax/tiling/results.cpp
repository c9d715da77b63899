// Makes room for the results, and writes tiles into it.
#include "reference/softmax/tiling/results.hpp"

#include <sys/mman.h>

#include <cfloat>

#include "fixtures/parallel.hpp"

namespace attncheck::softmax {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

// Sizes an array whose shape is set. Huge pages take a third of the time to touch.
void fill_with_zeros(Array& array) {
  const int64_t count = element_count(array.shape);
  array.values.reserve(count);
  char* start = reinterpret_cast<char*>(array.values.data());
  const auto skipped = int64_t(-reinterpret_cast<uintptr_t>(start) % kHugePage);
  const int64_t pages = (count * int64_t{sizeof(double)} - skipped) / kHugePage;
  if (pages > 1) madvise(start + skipped, pages * kHugePage, MADV_HUGEPAGE);
  array.values.resize(count);
}

void leave_unchecked(Array& systematic, const Pairs& pairs, int64_t sample) {
  const int64_t per_token = systematic.shape[2] * systematic.shape[3];
  for (int64_t b = 0; b < systematic.shape[0]; ++b) {
    for (int64_t token = 0; token < pairs.queries[b]; ++token) {
      if (is_sampled(token, systematic.shape[1], sample)) continue;
      std::fill_n(&systematic[{b, token, 0, 0}], per_token, kInfinity);
    }
  }
}

// Adds a term to a sum of `terms` in fp32. Rows that share a bias or a sink may err alike, so their
// σ add.
void accumulate(Expected& sum, int64_t i, const Scalar& term, double terms) {
  sum.value.values[i] += term.value;
  if (sum.systematic.values.empty()) return;
  sum.sigma.values[i] += std::sqrt(term.variance);
  sum.systematic.values[i] =
      std::min(DBL_MAX, sum.systematic.values[i] + parameter_sum_error(term, terms));
}

}  // namespace

Results::Results(const Case& c, const Pairs& pairs, bool bounds, int threads) : bounds_(bounds) {
  std::vector<Array*> arrays;
  std::vector<Array*> of_forward;
  int64_t bytes = 0;
  const auto plan = [&](Array& array, const Index& shape) {
    array.shape = shape;
    arrays.push_back(&array);
    bytes += element_count(shape) * int64_t{sizeof(double)};
  };
  for (const Operand* operand : c.operands()) {
    if (operand->is_input() || !operand->updates.empty()) continue;
    const Index shape = c.shape(*operand);
    Expected& expected = all_[operand->name];
    plan(expected.value, shape);
    if (!bounds) continue;
    plan(expected.sigma, shape);
    plan(expected.systematic, shape);
    if (operand->name == "o") plan(expected.guess, shape);
    if (!operand->is_backward()) of_forward.push_back(&expected.systematic);
  }
  parallel_for(std::ssize(arrays), bytes > kHugePage ? threads : 1,
               [&](int64_t i) { fill_with_zeros(*arrays[i]); });
  for (auto& [name, expected] : all_) expected.coherence.assign(expected.systematic.rows(), 1);
  const int64_t sample = c.integer("sample");
  for (Array* systematic : of_forward) leave_unchecked(*systematic, pairs, sample);

  const Array& o = all_.at("o").value;
  if (all_.contains("dsinks")) sink_terms_.resize(o.rows());
  if (all_.contains("dbias")) {
    const Index& shape = all_.at("dbias").value.shape;
    shares_bias_ = shape[0] < o.shape[0] || shape[2] < o.shape[2];
  }
}

// The mean of the values in the window: the output of a kernel that ignores the scores.
void Results::guess_output(const Slice& slice, const Place& place) {
  if (!bounds_) return;
  Array& guess = all_.at("o").guess;
  const Grid& v = slice.v.value;
  Grid before(v.rows() + 1, v.columns());
  std::fill_n(before[0], v.packs(), Pack{});
  each_pack(v, [&](int64_t key, int64_t c) { before[key + 1][c] = before[key][c] + v[key][c]; });
  for (int64_t row = 0; row < place.queries(); ++row) {
    const Query& query = slice.queries[row];
    if (query.end == query.begin) continue;
    Eigen::ArrayXd::Map(&guess[place.locate(row, true)], v.columns()) =
        1 / double(query.end - query.begin) * (before.row(query.end) - before.row(query.begin));
  }
}

void Results::note_overflow(const std::string& name, bool overflows) {
  if (!bounds_ || !overflows || !all_.contains(name)) return;
  const std::lock_guard lock(mutex_);
  all_.at(name).may_overflow = true;
}

void Results::scatter(const std::string& name, const Sums& sums, const Place& place, Range rows,
                      bool by_query) {
  if (!all_.contains(name)) return;
  Expected& expected = all_.at(name);
  const int64_t width = sums.value.columns();
  for (int64_t i = 0; i < rows.size(); ++i) {
    const int64_t start = flatten(expected.value.shape, place.locate(rows.begin + i, by_query));
    std::copy_n(sums.value.row(i).data(), width, &expected.value.values[start]);
    if (!bounds_) continue;
    for (int64_t c = 0; c < width; ++c) {
      expected.sigma.values[start + c] = std::sqrt(sums.variance.row(i)[c]);
      expected.systematic.values[start + c] = std::min(sums.systematic.row(i)[c], DBL_MAX);
    }
    expected.coherence[start / width] = float(sums.coherence[i]);
  }
  note_overflow(name, sums.overflows);
}

void Results::add(const QueryTile& tile, const Place& place, Range rows) {
  scatter("o", tile.o, place, rows, true);
  scatter("lse", tile.lse, place, rows, true);
  scatter("dq", tile.dq, place, rows, true);
  note_overflow("dk", tile.delta_overflows);
  note_overflow("dbias", tile.dbias_overflows);
  note_overflow("dsinks", tile.dq.overflows);
  const Array& o = all_.at("o").value;
  for (int64_t i = 0; i < rows.size(); ++i) {
    const Index at = place.locate(rows.begin + i, true);
    if (!sink_terms_.empty()) sink_terms_[flatten(o.shape, at) / o.shape[3]] = tile.dsinks[i];
    if (tile.dbias.value.columns() == 0) continue;
    Expected& dbias = all_.at("dbias");
    const int64_t start = flatten(dbias.value.shape, broadcast_row(dbias.value.shape, at));
    const double terms = double(o.rows()) / double(dbias.value.rows());
    for (int64_t j = 0; j < tile.keys.size(); ++j) {
      accumulate(dbias, start + tile.keys.begin + j, tile.dbias.at(i, j), terms);
    }
  }
}

void Results::add(const KeyTile& tile, const Place& place, Range keys) {
  scatter("dk", tile.dk, place, keys, false);
  scatter("dv", tile.dv, place, keys, false);
}

Expectations Results::finish() && {
  const Index& shape = all_.at("o").value.shape;
  for (int64_t row = 0; row < std::ssize(sink_terms_); ++row) {
    accumulate(all_.at("dsinks"), row % shape[2], sink_terms_[row], double(shape[0] * shape[1]));
  }
  return std::move(all_);
}

}  // namespace attncheck::softmax
