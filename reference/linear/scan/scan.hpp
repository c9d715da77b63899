// The one recurrence behind every operator of the linear family, as an operation of the tape:
//
//   S = diag(eᵍ) S + b (aᵀS) + k vᵀ        o = Sᵀq
//
// Each operand has a row for each token. A state is kept transposed, [dv, d].
#pragma once

#include "reference/autodiff/tape.hpp"
#include "reference/linear/scan/correlation.hpp"

namespace attncheck::linear {

// Which of the state's two axes a product with a vector sums over: Sᵀx, or S x.
enum class Side { key, value };

inline Side opposite(Side side) { return side == Side::key ? Side::value : Side::key; }

// Which tokens are equal in what each direction writes.
struct EqualTokens {
  TokenIds forward;   // in keys and values
  TokenIds backward;  // in queries and upstream gradients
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
  Side q_side = Side::key;    // with Side::value, o = S q

  // What kernels may do.
  int64_t chunk = 64;  // the most tokens in one chunk
  bool tensor_cores = true;
  std::optional<Format> saved;  // in which the backward pass finds every token's state
  const EqualTokens* ids = nullptr;

  [[nodiscard]] bool is_delta() const { return a && !b; }
};

struct Scanned {
  Var o;
  Var final;
};

Scanned scan(Scan s);

}  // namespace attncheck::linear
