// Where each sequence of a dense, packed or padded call lies.
#pragma once

#include "kernels/recurrent/call.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear {

// The tokens [batch, first] to [batch, first + length - 1] of the call's tensors.
struct Sequence {
  int64_t batch;
  int64_t first;
  int64_t length;
};

struct Sequences {
  View cu_seqlens;  // int32, when packed
  View seqused;     // int32, when padded
  int64_t count;
  int64_t longest;  // none is longer
  int64_t batches;  // the first two axes of the tensors
  int64_t tokens;

  ATTNCHECK_DEVICE Sequence operator[](int64_t n) const {
    if (cu_seqlens.present()) {
      const int64_t first = *cu_seqlens.address<int32_t>({n});
      return {.batch = 0, .first = first, .length = *cu_seqlens.address<int32_t>({n + 1}) - first};
    }
    return {.batch = n, .first = 0, .length = used(n)};
  }

  // How many tokens of a stored batch belong to a sequence.
  ATTNCHECK_DEVICE int64_t used(int64_t batch) const {
    return seqused.present() ? *seqused.address<int32_t>({batch}) : tokens;
  }
};

// `like` is any of the call's [b, t, ...] tensors.
inline Sequences read_sequences(const attncheck_call* call, const View& like) {
  const View cu_seqlens = find_view(call, "cu_seqlens", kAsGiven);
  const auto limit = static_cast<int64_t>(find_number(call, "t", double(like.shape[1])));
  return {.cu_seqlens = cu_seqlens,
          .seqused = find_view(call, "seqused", kAsGiven),
          .count = cu_seqlens.present() ? cu_seqlens.shape[0] - 1 : like.shape[0],
          .longest = smaller(limit, like.shape[1]),
          .batches = like.shape[0],
          .tokens = like.shape[1]};
}

}  // namespace linear
}  // namespace attncheck::inline ATTNCHECK_TARGET
