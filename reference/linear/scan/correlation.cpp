// Finds common means, repeated tokens and repeated significands in the inputs.
#include "reference/linear/scan/correlation.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <memory_resource>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "reference/linear/scan/pack.hpp"

namespace attncheck::linear {
namespace {

constexpr int kNeighbours = 4;  // on each side

}  // namespace

Vector overlap(const Matrix& x, const Matrix& y) {
  const int64_t tokens = x.rows();
  Vector ratios = Vector::Ones(tokens);
  if (x.cols() == 1) return ratios;
  const Vector beyond = Vector::Zero(x.cols());
  for_rows(tokens, x.cols(), [&](int64_t t) {
    std::array<const double*, 2 * kNeighbours> others;
    for (int n = 0; n < 2 * kNeighbours; ++n) {
      const int64_t s = t + n - kNeighbours + int(n >= kNeighbours);
      others[n] = s >= 0 && s < tokens ? &y(s, 0) : beyond.data();
    }
    Eigen::Array<double, 2 * kNeighbours, kLanes, Eigen::RowMajor> dots;
    dots.setZero();
    Pack squares = Pack::Zero();
    for (int64_t i = 0, d = x.cols(); i < d; i += kLanes) {
      const Pack own = load_pack(x, t, i);
      Pack more = Pack::Zero();
#pragma GCC unroll 8
      for (int n = 0; n < 2 * kNeighbours; ++n) {
        const Pack terms = own * load_pack(others[n], i, d);
        dots.row(n) += terms;
        more += terms * terms;
      }
      squares += more;
    }
    const double apart = squares.sum();
    if (apart > 0) ratios[t] = larger(dots.rowwise().sum().square().sum() / apart, 1.0);
  });
  return ratios;
}

Vector chunk_overlap(const Matrix& x, const Matrix& y, int64_t chunk) {
  const int64_t tokens = x.rows();
  const int64_t span = std::min(chunk, tokens);
  Vector ratios = Vector::Ones(tokens);
  if (x.cols() == 1 || tokens <= kNeighbours + 1) return ratios;
  for_rows(ceil_div(tokens, chunk), chunk * x.cols(), [&](int64_t index) {
    const int64_t first = index * chunk;
    const int64_t count = std::min(chunk, tokens - first);
    const int64_t start = first + count - span;
    const auto others = y.middleRows(start, span);
    Matrix scores(count, span);
    scores.matrix().noalias() = x.middleRows(first, count).matrix() * others.matrix().transpose();
    const Vector squares = others.square().colwise().sum();
    for (int64_t t = first; t < first + count; ++t) {
      scores(t - first, t - start) = 0;
      const double apart = (x.row(t).square() * (squares - y.row(t).square())).sum();
      // Where its own y dwarfs the others, the difference is noise. No ratio exceeds the length.
      const double ratio = scores.row(t - first).square().sum() / apart;
      if (apart > 0 && ratio > 1) ratios[t] = std::min(ratio, double(x.cols()));
    }
  });
  return ratios;
}

TokenIds token_ids(const std::vector<const Matrix*>& matrices, int64_t tokens) {
  std::vector<uint64_t> hashes(tokens);
  for (const Matrix* x : matrices) {
    for_rows(tokens, x->cols(), [&](int64_t t) {
      const std::string_view bytes(reinterpret_cast<const char*>(&(*x)(t, 0)),
                                   x->cols() * sizeof(double));
      hashes[t] = hashes[t] * 31 + std::hash<std::string_view>()(bytes);
    });
  }
  std::pmr::monotonic_buffer_resource memory;
  std::pmr::unordered_map<uint64_t, int64_t> seen(tokens, &memory);
  TokenIds ids(tokens);
  for (int64_t t = 0; t < tokens; ++t)
    ids[t] = seen.try_emplace(hashes[t], std::ssize(seen)).first->second;
  return ids;
}

double mean_repeats(const TokenIds& ids) {
  return ids.empty() ? 1 : double(ids.size()) / double(std::ranges::max(ids) + 1);
}

double same_significand_chance(const Matrix& x) {
  constexpr int kBins = 128;  // bf16's significands
  using Counts = Eigen::Array<int64_t, kBins, 1>;
  Counts counts = Counts::Zero();
  std::mutex counting;
  for_blocks(x.rows(), x.cols(), [&](Range block) {
    Counts own = Counts::Zero();
    for (const double value : flat(x, block)) {
      const auto bits = std::bit_cast<uint64_t>(value);
      own[(bits >> 45) % kBins] += int(bits << 1 != 0);
    }
    const std::lock_guard lock(counting);
    counts += own;
  });
  const double total = counts.sum();
  return total > 0 ? counts.cast<double>().square().sum() / square(total) : 0;
}

}  // namespace attncheck::linear
