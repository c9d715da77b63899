// One line of a tile, which a block works on: its scores and dP, with their errors.
#pragma once

#include "reference/softmax/gpu/batch.hpp"
#include "reference/softmax/gpu/block.hpp"

namespace attncheck::softmax::gpu {

// The grid is tiles × lines.
struct Line {
  __device__ explicit Line(const Batch& batch)
      : batch(batch),
        rules(batch.rules),
        tile(batch.tiles[blockIdx.x]),
        head(*tile.head),
        index(blockIdx.y),
        row(tile.first_line + index),
        length(tile.columns()),
        first_pair(tile.first_pair(index)) {}

  [[nodiscard]] __device__ bool exists() const { return index < tile.lines; }
  [[nodiscard]] __device__ Notes& notes() const { return batch.notes[tile.before.lines + index]; }
  [[nodiscard]] __device__ Terms own(const Terms& all) const {
    return {all.from(first_pair), all.ties + first_pair};
  }
  [[nodiscard]] __device__ int64_t query(int j) const {
    return batch.along_query ? row : tile.row_of(j);
  }
  [[nodiscard]] __device__ int64_t key(int j) const {
    return batch.along_query ? tile.row_of(j) : row;
  }
  [[nodiscard]] __device__ bool has(int j, uint8_t flag) const {
    return head.flags != nullptr && (head.flags[query(j) * head.keys + key(j)] & flag) != 0;
  }
  [[nodiscard]] __device__ Scalar after_dropout(int j, const Scalar& x) const {
    return rules.drops ? rules.drop(x, double(!has(j, kDropped))) : x;
  }

  const Batch& batch;
  const Rules& rules;
  const Tile& tile;
  const Head& head;
  const int64_t index;
  const int64_t row;
  const int64_t length;
  const int64_t first_pair;
};

// A line of dot products of two inputs, one of which belongs to the queries and one to the keys.
class Dots {
 public:
  __device__ Dots(const Line& line, const DotPlanes& planes, const Factor& of_queries,
                  const Factor& of_keys, double scale)
      : line_(line),
        planes_(planes),
        a_(line.batch.along_query ? of_queries : of_keys),
        b_(line.batch.along_query ? of_keys : of_queries),
        scale_(scale),
        d_(double(a_.width)),
        error_(d_, scale, line.rules.numerics.step),
        operand_errors_(a_, b_, d_, line.rules.numerics) {}

  __device__ Scalar operator[](int j) const {
    const Numerics& numerics = line_.rules.numerics;
    const int64_t pair = line_.first_pair + j;
    Scalar dot = error_(planes_.value[pair], a_.norm2[line_.row], norm2(j));
    if (numerics.tf32_operands) dot = tf32_operands(dot);
    if (operand_errors_.any()) dot = operand_errors_(dot, planes_.energy[pair]);
    if (is_int8()) dot = cast_operands(dot, int8_variance(norm2(j)), 1, d_);
    if (numerics.fp8_tile_sums) {
      dot = short_dot_product(dot, max(planes_.steps[pair], sqrt(planes_.exact_energy[pair])), d_);
    }
    return numerics.scores && scale_ != 0 ? stored_scores(dot, scale_, numerics.work) : dot;
  }

  [[nodiscard]] __device__ double copies(int j) const { return b_.copies_of(line_.tile.row_of(j)); }

  // A relative variance that is common to the line. All threads must call it.
  [[nodiscard]] __device__ double shared() const {
    double variance = 0;
    if (operand_errors_.any()) {
      const double* energy = planes_.energy + line_.first_pair;
      variance =
          operand_errors_.casts * max_over(line_.length, 0, [&](int j) { return energy[j]; });
    }
    return is_int8() && line_.length > 0 ? variance + int8_variance(largest_norm2()) : variance;
  }

  // All threads must call it.
  [[nodiscard]] __device__ bool overflows() const {
    const Numerics& numerics = line_.rules.numerics;
    if (line_.length == 0) return false;
    const double norms = sqrt(a_.norm2[line_.row] * largest_norm2());
    const double largest =
        numerics.scores ? max_over(line_.length, 0, [&](int j) { return size_of((*this)[j]); }) : 0;
    return a_.overflows || b_.overflows || dots_overflow(norms, largest, scale_, numerics);
  }

 private:
  [[nodiscard]] __device__ double norm2(int j) const { return b_.norm2[line_.tile.row_of(j)]; }
  [[nodiscard]] __device__ double largest_norm2() const {
    return max_over(line_.length, 0, [&](int j) { return norm2(j); });
  }
  [[nodiscard]] __device__ bool is_int8() const { return a_.int8_variance + b_.int8_variance > 0; }
  [[nodiscard]] __device__ double int8_variance(double column_norm2) const {
    return square(scale_) * int8_dot_variance(a_.int8_variance, a_.norm2[line_.row],
                                              b_.int8_variance, column_norm2, d_);
  }

  const Line& line_;
  const DotPlanes& planes_;
  const Factor& a_;
  const Factor& b_;
  double scale_;
  double d_;
  DotProduct error_;
  OperandErrors operand_errors_;
};

// S and dP along a line. dP may be read only where there is a backward pass.
struct Pairs {
  __device__ explicit Pairs(const Line& line)
      : line(line),
        qk(line, line.batch.s, line.head.q, line.head.k, line.rules.scale),
        dov(line, line.batch.dp, line.head.d_o, line.head.v, 1) {}

  // The score that enters the softmax, −∞ for a hidden pair, and the softcap's slope.
  [[nodiscard]] __device__ Capped<double> score(int j) const {
    const Rules& rules = line.rules;
    const Head& head = line.head;
    const QueryOptions& query = head.queries[line.query(j)];
    const int64_t key = line.key(j);
    Capped<double> capped{.score = qk[j]};
    if (rules.softcap > 0) capped = softcap(capped.score, rules.softcap, rules.numerics);
    Scalar& s = capped.score;
    if (query.slope != 0) s = alibi(s, query.slope, query.position, double(key), rules.numerics);
    if (head.bias != nullptr) {
      s = bias(s, head.bias[line.query(j) * head.keys + key], rules.bias_variance, rules.numerics);
    }
    if (key < query.window.begin || key >= query.window.end || line.has(j, kHidden)) {
      s.value = -kInfinity;
    }
    return capped;
  }

  [[nodiscard]] __device__ Scalar dp(int j) const { return line.after_dropout(j, dov[j]); }

  const Line& line;
  Dots qk;
  Dots dov;
};

}  // namespace attncheck::softmax::gpu
