# Faults at the edges of a sliding window.

fault(window_counts_own_key inference "the left width includes the query's own key")
caught(accuracy "softmax_attention tq=1 tk=2 d=16 dtype=bf16 window_left=1 grad=none")
edit(softmax/sequence.hpp "query + position - options.left" "query + position - options.left + 1")

fault(window_tile_skipped inference "a block starts at the key tile of its last query's window")
caught(accuracy "softmax_attention tq=128 tk=2 d=16 dtype=bf16 causal=top_left window_left=63 grad=none")
edit(softmax/flash/forward.hpp "sequence.key_begin(block_query)"
     "sequence.key_begin(block_query + block_queries - 1)")

fault(backward_window_ends_early training "a key tile stops at the last query that sees its first key")
caught(accuracy "softmax_attention tq=1 tk=9 d=16 dtype=fp16 window_left=7")
edit(softmax/flash/backward.hpp "query_end(key.token + kBlockRows - 1)" "query_end(key.token)")
