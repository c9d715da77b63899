# Faults in the backward pass's formulas.

fault(dq_one_percent_large bf16 "dQ is 1% too large")
caught(accuracy "softmax_attention tq=2 tk=63 d=33 dtype=bf16 seed=1655")
edit(softmax/flash/dq.hpp "x *= p.problem.scale" "x *= 1.01F * p.problem.scale")

fault(dk_not_scaled fp16 "dK lacks the scale")
caught(accuracy "softmax_attention tq=1 tk=2 d=16 dtype=fp16")
edit(softmax/flash/backward.hpp "x *= problem.scale;" "")

fault(delta_left_out fp16 "dS is P dP, without the term of the softmax's denominator")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash/backward.hpp " - row.delta" "")

fault(delta_over_key_channels fp16 "dO . O stops at d channels, though dv is larger")
caught(memory "softmax_attention tq=1 d=16 dv=32 dtype=fp16")
edit(softmax/statistics.hpp "p.o.columns()" "smaller(p.problem.head_dim, p.o.columns())")

fault(group_not_summed fp16 "dK and dV come from the first query head of their group alone")
caught(limits "softmax_attention hq=2 hkv=1 tq=1 d=16 dtype=fp16")
edit(softmax/flash/backward.hpp "(key.head + 1) * problem.group" "key.head * problem.group + 1")

fault(dk_needs_dq fp16 "dS is skipped unless dQ is wanted")
caught(mixed_dtype "softmax_attention tq=1 tk=2 d=16 dtype=fp16 grad=k")
edit(softmax/flash/backward.hpp "in_slice(problem.dk)" "problem.dq.present() ? in_slice(problem.dk) : 0")
