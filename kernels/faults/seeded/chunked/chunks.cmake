# Faults at the edges of chunks and sequences.

fault(chunk_carry_not_decayed chunk_gla "the state passes from chunk to chunk without decay")
caught(accuracy "gla t=65 d=16 dtype=bf16 initial_state=given grad=none")
edit(chunked/decay.hpp "return decay(-1, sums.rows - 1, channel);" "return 1;")

fault(chunk_carry_decayed_twice chunk_ssd "a chunk's last gate acts twice on the state that it passes on")
caught(accuracy "ssd t=1 d=16 dtype=bf16 gates=usual initial_state=given final_state=yes grad=none")
edit(chunked/decay.hpp "return decay(-1, sums.rows - 1, channel);"
     "return decay(-1, sums.rows - 1, channel) * decay(sums.rows - 2, sums.rows - 1, channel);")

fault(chunk_tail_not_in_state chunk_gla "the final state lacks the tokens after the last multiple of 16")
caught(accuracy "gla t=1 d=16 dtype=bf16 final_state=yes")
edit(chunked/sweep.hpp "{rows, keys(s)}" "{rows / kPiece * kPiece, keys(s)}")

fault(chunk_tail_scores_unmasked chunk_ssd "gradients multiply the scores past a sequence's end by 0")
caught(accuracy "ssd t=1 d=16 dtype=bf16")
edit(chunked/decay.hpp "i < rows && level.holds(i, j)" "level.holds(i, j)")

fault(chunk_start_before_sequence chunk_ssd "an initial state decays from the last multiple of 64 in the packed tokens")
caught(invariance "ssd b=2 t=1 d=16 dtype=bf16 initial_state=given varlen=padded grad=dt+C seed=5556")
edit(chunked/chunks.hpp "  int64_t first;" "  int64_t first, lead;")
edit(chunked/chunks.hpp ".first = sequence.first + index * kTile,"
     ".first = sequence.first + index * kTile, .lead = index == 0 ? sequence.first % kTile : 0,")
edit(chunked/steps.hpp "double sum = 0;" [[
    double sum = 0;
    for (int t = -chunk.lead; t < 0; ++t) {
      sum += larger(log_gate(given, chunk.head, raw(t, thread)).value, kLowestGate);
    }]])

fault(chunk_diagonal_masked chunk_gla "a query does not see its own token")
caught(accuracy "gla t=1 d=16 dtype=bf16")
edit(chunked/chunks.hpp ".low = kWithDiagonal" ".low = kBelowDiagonal")

fault(chunk_barrier_missing chunk_gla "dg is summed over a chunk before every warp has added its terms")
caught(accuracy "gla t=5 d=27 dtype=bf16")
edit(chunked/key_gradients.hpp "block_barrier();  // The terms are whole." "")
