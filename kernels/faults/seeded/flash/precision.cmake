# Faults that round where, or as, the declared profile does not.

fault(output_truncated bf16 "outputs are truncated to bf16, not rounded")
caught(invariance "softmax_attention tq=1 tk=2 d=32 dv=16 dtype=bf16 seed=9084")
edit(device/tiles.hpp "*at = round_to<Bfloat16>(x);" "at->bits = host::bits_of(x) >> 16;")

fault(weights_truncated bf16 "P and dS are truncated to bf16, not rounded")
caught(determinism "softmax_attention b=2 hq=2 tq=38 tk=17 d=16 dtype=bf16 inputs=one_hot")
edit(device/primitives.hpp "round_to<T>(low).bits | (uint32_t{round_to<T>(high).bits} << 16)"
     "host::bits_of(low) >> 16 | (host::bits_of(high) & 0xffff0000)")

fault(dq_summed_in_16_bits bf16 "dQ is added up across key tiles in bf16")
caught(accuracy "softmax_attention tq=1 tk=7759 d=16 dtype=bf16 seed=3418")
edit(softmax/flash/backward.hpp "atomic_add(at, x);" "*at = to_float(round_to<T>(*at + x));")

fault(output_summed_in_fp16 fp16 "the unnormalised output is kept in fp16 between key tiles")
caught(range "softmax_attention tq=1 tk=2 d=32 dv=16 dtype=fp16 inputs=largest")
edit(softmax/flash/forward.hpp "0, {keys, problem.value_dim});" [[0, {keys, problem.value_dim});
    for_each(o, D, [](float& x, Cell) { x = to_float(round_to<T>(x)); });]])

fault(scores_in_16_bits fp16 "the forward pass rounds its scores to fp16")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash/forward.hpp "rounded_product(x, problem.scale)"
     "to_float(round_to<Half>(x * problem.scale))")

fault(log2e_in_16_bits fp16 "the constant log2(e) is rounded to fp16")
caught(accuracy "softmax_attention tq=1 tk=2 d=16 dtype=fp16")
edit(device/arithmetic.hpp "1.44269504088896341F" "1.4423828125F")

fault(subnormal_outputs_flushed fp16 "fp16 outputs below 2^-14 become 0")
caught(accuracy "softmax_attention tq=1 tk=11 d=16 dtype=fp16")
edit(device/tiles.hpp "*at = round_to<Half>(x);"
     "*at = round_to<Half>(__builtin_fabsf(x) < 0x1p-14F ? 0 : x);")
