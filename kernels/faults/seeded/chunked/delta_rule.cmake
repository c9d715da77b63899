# Faults in the delta rule's triangular system and its gradient.

fault(chunk_solve_truncated chunk_gated_delta_rule "the triangular solve treats a chunk's two halves as independent")
caught(accuracy "gated_delta_rule t=33 d=16 dtype=bf16")
edit(chunked/scores.hpp "for (int known = start;" "for (int known = first & 32;")

fault(chunk_dbeta_lacks_reading chunk_gated_delta_rule "dbeta takes v for the whole residual")
caught(accuracy "gated_delta_rule t=8 d=16 dtype=bf16")
edit(chunked/value_gradients.hpp "(v(cell.row, c) + x)" "v(cell.row, c)")

fault(chunk_dbeta_one_percent chunk_gated_delta_rule "dbeta is 1% too large")
caught(accuracy "gated_delta_rule b=8 h=8 t=1 d=16 dtype=bf16 inputs=positive")
edit(chunked/value_gradients.hpp "store(row, 0, sum)" "store(row, 0, 1.01F * sum)")
