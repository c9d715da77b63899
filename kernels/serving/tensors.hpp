// The tensors of a serving call: packed, padded or paged, in any dtype, with their descales.
#pragma once

#include <cstring>

#include "kernels/decode/problem.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace serving {

using decode::Lengths;
using decode::read_index;
using decode::Span;

ATTNCHECK_DEVICE int read_int(const View& table, Row row, int column = 0) {
  return *table.address<int32_t>(row, column);
}

// Where a sequence's keys lie: by a block table, by a CSR table, or in one row of the cache.
struct Pages {
  int size;  // 0: not paged
  View block_table;
  View indptr, indices, last_length;
  View rows, left_pads;  // cache_batch_idx and cache_leftpad

  ATTNCHECK_DEVICE Span keys(const Lengths& lengths, int64_t b) const {
    if (indptr.present()) {
      const int whole_pages = larger(read_index(indptr, b + 1) - read_index(indptr, b) - 1, 0);
      return {b, 0, whole_pages * size + read_index(last_length, b)};
    }
    const Span span = lengths.of(b);
    const int pad = left_pads.present() ? read_index(left_pads, b) : 0;
    return {rows.present() ? read_index(rows, b) : span.batch, span.first + pad, span.length - pad};
  }

  ATTNCHECK_DEVICE Row row(const Span& keys, int key, int64_t head) const {
    if (size == 0) return keys.row(key, head);
    const int64_t page = indptr.present()
                             ? read_index(indices, read_index(indptr, keys.batch) + key / size)
                             : read_index(block_table, keys.batch, key / size);
    return {page, key % size, head};
  }
};

// Q, K or V.
struct Input {
  View view;
  bool fp8;
  float scale;
  View by_head;   // [b, hkv]
  View by_block;  // [b, h, blocks]
  int block;

  ATTNCHECK_DEVICE float descale(int64_t b, int token, int64_t head, int64_t kv_head) const {
    if (by_block.present()) return by_block.load({b, head, token / block}, 0);
    return by_head.present() ? by_head.load({b, kv_head, 0}, 0) : scale;
  }

  // Calls visit(channel, its stored value) for each channel of a row.
  template <class Visit>
  ATTNCHECK_DEVICE void each(Row row, Visit visit) const {
    if (fp8) return each_of<uint8_t>(row, visit);
    if (view.element == Element::kHalf) return each_of<Half>(row, visit);
    if (view.element == Element::kBfloat16) return each_of<Bfloat16>(row, visit);
    each_of<float>(row, visit);
  }

  template <class T, class Visit>
  ATTNCHECK_DEVICE void each_of(Row row, Visit visit) const {
    const T* x = view.address<T>(row);
    const int64_t stride = view.stride[3];
    for (int c = 0, width = view.columns(); c < width; ++c) {
      if constexpr (sizeof(T) == 1) {
        visit(c, decode::widen_fp8(x[c * stride]));
      } else {
        visit(c, to_float(x[c * stride]));
      }
    }
  }
};

inline double number(const attncheck_call* call, const char* name) {
  return attncheck_find_option(call, name)->number;
}

inline bool has(const attncheck_call* call, const char* name, const char* text) {
  return std::strcmp(attncheck_find_option(call, name)->text, text) == 0;
}

// `name` is q, k or v.
inline Input find_input(const attncheck_call* call, char name) {
  char text[] = {name, 0};
  char scale[] = "?_scale", by_head[] = "?_descale", by_block[] = "?_block_descale";
  scale[0] = by_head[0] = by_block[0] = name;
  View view = find_view(call, text);
  if (name != 'q' && has(call, "kv_layout", "HND")) {
    view = {.data = view.data,
            .element = view.element,
            .shape = {view.shape[0], view.shape[2], view.shape[1], view.shape[3]},
            .stride = {view.stride[0], view.stride[2], view.stride[1], view.stride[3]}};
  }
  return {.view = view,
          .fp8 = attncheck_find_tensor(call, text)->dtype.code == ATTNCHECK_DL_FLOAT8_E4M3FN,
          .scale = static_cast<float>(number(call, scale)),
          .by_head = find_view(call, by_head),
          .by_block = find_view(call, by_block),
          .block = static_cast<int>(number(call, "descale_block"))};
}

}  // namespace serving
}  // namespace attncheck::inline ATTNCHECK_TARGET
