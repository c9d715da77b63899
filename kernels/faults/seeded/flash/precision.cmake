# Faults that round where, or as, the declared profile does not.

fault(output_truncated bf16 "outputs are truncated to bf16, not rounded")
caught(invariance "softmax_attention tq=1 tk=2 d=32 dv=16 dtype=bf16 seed=9084")
edit(device/runs.hpp "round_to<T>(run.x[i]);"
     "round_to<T>(std::is_same_v<T, Bfloat16> ? host::float_of(host::bits_of(run.x[i]) & 0xffff0000) : run.x[i]);")

fault(weights_truncated bf16 "P and dS are truncated to bf16, not rounded")
caught(determinism "softmax_attention b=2 hq=2 tq=38 tk=17 d=16 dtype=bf16 inputs=one_hot")
edit(device/primitives.hpp "round_to<T>(low).bits | (uint32_t{round_to<T>(high).bits} << 16)"
     "host::bits_of(low) >> 16 | (host::bits_of(high) & 0xffff0000)")

fault(dq_summed_in_16_bits bf16 "dQ is added up across key tiles in bf16")
caught(accuracy "softmax_attention tq=1 tk=7759 d=16 dtype=bf16 seed=3418")
edit(device/primitives.hpp "atomic_add(sums + i, x[i]);"
     "sums[i] = host::widen(host::round_to_bfloat16(sums[i] + x[i]));")

fault(output_summed_in_fp16 fp16 "the unnormalised output is kept in fp16 between key tiles")
caught(range "softmax_attention tq=1 tk=2 d=32 dv=16 dtype=fp16 inputs=largest")
edit(softmax/flash/forward.hpp "0, {keys, used.value_dim});" [[0, {keys, used.value_dim});
  for (auto& o : rows.o) for_each(o, D, [](float& x, Cell) { x = to_float(round_to<T>(x)); });]])

fault(scores_in_16_bits fp16 "the forward pass rounds its scores to fp16")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash/forward.hpp "rounded_product(x, problem.scale)"
     "to_float(round_to<Half>(x * problem.scale))")

fault(log2e_in_16_bits fp16 "the constant log2(e) is rounded to fp16")
caught(accuracy "softmax_attention tq=1 tk=2 d=16 dtype=fp16")
edit(device/arithmetic.hpp "1.44269504088896341F" "1.4423828125F")

fault(subnormal_outputs_flushed fp16 "fp16 outputs below 2^-14 become 0")
caught(accuracy "softmax_attention tq=1 tk=11 d=16 dtype=fp16")
edit(device/runs.hpp "round_to<T>(run.x[i]);"
     "round_to<T>(std::is_same_v<T, Half> && __builtin_fabsf(run.x[i]) < 0x1p-14F ? 0 : run.x[i]);")
