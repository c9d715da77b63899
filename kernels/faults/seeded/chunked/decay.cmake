# Faults in the sums of gates, and in their gradient.

fault(chunk_exclusive_decay chunk_ssd "the sum of gates leaves out the token's own")
caught(accuracy "ssd t=4 d=16 dtype=bf16 gates=usual")
edit(chunked/steps.hpp "stage.x[t][thread] = static_cast<float>(sum);" "stage.x[t][thread] = sum - gate;")

fault(chunk_gate_sum_overflows chunk_gla "the decay between two tokens is factored as e^G[i] e^-G[j]")
caught(accuracy "gla t=16 d=16 dtype=bf16 gates=strong")
edit(chunked/decay.hpp "exponential(later_sum - earlier_sum)" "exponential(later_sum) * exponential(-earlier_sum)")

fault(chunk_zero_gate_masked chunk_gated_delta_rule "a pair is masked unless its exponent is below 0")
caught(accuracy "gated_delta_rule t=2 d=16 dtype=bf16 gates=zero")
edit(chunked/decay.hpp "by_channel ? 1 : decay(j, i, 0)"
     "i == j || sums.at<float>(i, 0) < sums.at<float>(j, 0) ? decay(j, i, 0) : 0")

fault(chunk_dg_lacks_carry chunk_gla "dg lacks the term of the state that crosses the whole chunk")
caught(accuracy "gla t=1 d=16 dtype=bf16 initial_state=given final_state=yes")
edit(chunked/key_gradients.hpp "sum *= gates_of(p, chunk).across_chunk(key + c);" "sum = 0;")

fault(chunk_dg_one_percent chunk_gla "dg is 1% too large")
caught(accuracy "gla b=2 h=8 t=13 d=16 dtype=bf16 hgrn2=yes initial_state=given inputs=ties seed=7729")
edit(chunked/key_gradients.hpp "key + c, after_here[thread][c])" "key + c, 1.01F * after_here[thread][c])")
