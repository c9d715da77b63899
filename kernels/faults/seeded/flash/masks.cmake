# Faults in which keys a query sees.

fault(causal_shows_next_key fp16 "the forward pass lets a query see one key of its future")
caught(determinism "softmax_attention tq=1 tk=2 d=16 dtype=fp16 causal=top_left")
edit(softmax/problem.hpp "query + diagonal + 1" "query + diagonal + 2")

fault(backward_hides_diagonal fp16 "the backward pass hides the last key that a query sees")
caught(determinism "softmax_attention tq=1 d=16 dtype=fp16 causal=top_left")
edit(softmax/problem.hpp "key - diagonal" "key - diagonal + 1")
edit(softmax/flash/backward.hpp "mask.sees_all(corner.query, corner.key + kPiece)" "false")

fault(bottom_right_as_top_left fp16 "the causal diagonal ignores tk - tq")
caught(invariance "softmax_attention tq=1 tk=2 d=16 dtype=fp16 causal=bottom_right")
edit(softmax/problem.hpp "return tk - tq;" "return 0;")

fault(backward_always_causal fp16 "the backward pass applies a causal mask that was not asked for")
caught(accuracy "softmax_attention tq=1 tk=2 d=16 dtype=fp16")
edit(softmax/problem.hpp "key - diagonal" "key - (diagonal == tk ? 0 : diagonal)")
edit(softmax/flash/backward.hpp "mask.sees_all(corner.query, corner.key + kPiece)" "false")

fault(diagonal_tile_skipped fp16 "a block stops at the key tile of its first query's diagonal")
caught(accuracy "softmax_attention tq=2 tk=1 d=16 dtype=fp16 causal=bottom_right")
edit(softmax/flash/forward.hpp "mask.key_end(block_query + block_queries - 1)"
     "smaller(mask.tk, round_up(mask.key_end(block_query), kKeys))")

fault(mask_is_finite fp16 "a hidden score is -10000, not -inf")
caught(accuracy "softmax_attention tq=2 tk=1 d=16 dtype=fp16 causal=bottom_right")
edit(softmax/flash/forward.hpp "? x : -kInfinity" "? x : -1e4F")

fault(empty_row_divides_by_zero fp16 "a row that sees no key is divided by its sum of 0")
caught(accuracy "softmax_attention tq=2 tk=1 d=16 dtype=fp16 causal=bottom_right")
edit(softmax/statistics.hpp "sum == 0 ? 0 : 1 / sum" "1 / sum")

fault(empty_row_has_finite_lse fp16 "a row that sees no key has an LSE of 0")
caught(accuracy "softmax_attention tq=2 tk=1 d=16 dtype=fp16 causal=bottom_right")
edit(softmax/statistics.hpp "natural_log(softmax.sum)" "natural_log(larger(softmax.sum, 1.0F))")
