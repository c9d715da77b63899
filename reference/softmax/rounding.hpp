// The rounding of a line of intermediates, whose equal elements round alike.
#pragma once

#include "reference/softmax/lines.hpp"

namespace attncheck::softmax {

// A view of a line after its rounding.
struct Rounded {
  Line before;
  const Pack* size;     // the most that an element can be
  const Counts* group;  // how many share its bin
  double u;
  double min_normal;
  double heavy;       // a bin that weighs more than this counts in full
  double truncation;  // a relative variance

  [[nodiscard]] Pack ties(int64_t j) const { return to_pack(group[j]); }

  Uncertain operator[](int64_t j) const {
    const Pack worst = min(u * max(size[j], min_normal), size[j]);
    const Pack summed = ties(j) * size[j] > heavy ? worst : 0;
    Uncertain x = before[j];
    x.bias += summed + min(size[j], kFlush);
    x.variance += square(worst - summed) * (1.0 / 3) + truncation * square(x.value);
    return x;
  }
};

// Rounds one line after another.
class Rounder {
 public:
  // `truncation` is one more relative variance. Without `bounds`, nothing is added.
  Rounder(int64_t length, const Format& format, double truncation, bool bounds);

  // Where to write the next line, with 0 ± 0 in the rest of its last pack. One more pack is free.
  Line line() { return {storage_[0], storage_[1], storage_[2]}; }
  // Valid until the next line is written.
  Rounded round();
  [[nodiscard]] bool overflows() const { return largest_ > format_.max; }

 private:
  double count_bins();

  int64_t packs_;
  Format format_;
  double truncation_;
  Grid storage_;
  std::vector<int32_t> counts_;  // of each bin; 0 between lines
  double largest_ = 0;
};

}  // namespace attncheck::softmax
