// The one recurrence of the linear family, S = diag(eᵍ) S + b (aᵀS) + k vᵀ, as an operation of a
// tape. A state is kept transposed, [dv, d].
#pragma once

#include "reference/autodiff/tape.hpp"

namespace attncheck::linear {

// Which tokens repeat: equal ones have the same number.
struct Likeness {
  std::vector<int64_t> forward;   // in keys and values
  std::vector<int64_t> backward;  // in queries and arriving gradients
};

struct Scan {
  Var q;
  Var k;
  Var v;
  Var g;  // one column, or one for each channel of k; none: no decay
  Var a;  // none: the state is not read back
  Var b;  // none beside an a: b is k, and a reads the decayed state, as in the delta rule
  Var initial;
  double scale = 1;
  bool reads_before = false;  // o sees the state before the token's step
  bool across = false;        // o = S q, in place of Sᵀq

  // What kernels may do.
  int64_t chunk = 64;  // the most tokens in one chunk
  bool tensor_cores = true;
  std::optional<Format> saved;  // in which the backward pass finds every token's state
  const Likeness* likeness = nullptr;

  [[nodiscard]] bool is_delta() const { return a && !b; }
};

struct Scanned {
  Var o;
  Var final;
};

Scanned scan(const Scan& given);

}  // namespace attncheck::linear
