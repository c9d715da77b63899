# Faults in the scale and in the online softmax.

fault(given_scale_ignored fp16 "the scale is always 1/sqrt(d)")
caught(mixed_dtype "softmax_attention tq=1 d=16 dtype=fp16 scale=0")
edit(softmax/problem.hpp "scale != nullptr ? scale->number" "false ? 0")

fault(scale_of_padded_head_dim fp16 "the default scale comes from the head dim after padding")
caught(determinism "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/problem.hpp "scale != nullptr ?" [[std::strcmp(scale->text, "default") != 0 ?]])
edit(softmax/problem.hpp "__builtin_sqrt(q.columns())" "__builtin_sqrt(round_up(q.columns(), 32))")

fault(output_not_rescaled fp16 "the output so far is not moved to a new maximum")
caught(invariance "softmax_attention tq=1 tk=66 d=16 dtype=fp16")
edit(softmax/flash/forward.hpp "x *= correction[cell.half];" "")

fault(maximum_starts_at_zero fp16 "the running maximum starts at 0, so very negative scores vanish")
caught(limits "softmax_attention tq=1 d=128 dv=16 dtype=fp16 scale=-0.2 inputs=offset")
edit(softmax/statistics.hpp "float max = -kInfinity;" "float max = 0;")

fault(maximum_of_first_tile fp16 "the maximum of the first key tile serves for the whole row")
caught(mixed_dtype "softmax_attention tq=2 tk=65 d=64 dv=16 dtype=fp16 inputs=dominant")
edit(softmax/statistics.hpp "max = larger(max, candidate);" "if (max == -kInfinity) max = candidate;")

fault(fused_scale_and_subtract bf16 "an fma takes a rounded maximum from an unrounded score")
caught(range "softmax_attention tq=1 d=16 dtype=bf16 gain=133120")
edit(softmax/statistics.hpp "exponential<U>(score - shift());"
     "power_of_two(multiply_add(score, 1.44269504F, -shift() * 1.44269504F));")

fault(lse_in_base_2 fp16 "the LSE adds a base-2 logarithm to a natural maximum")
caught(accuracy "softmax_attention tq=1 tk=2 d=16 dtype=fp16")
edit(softmax/statistics.hpp "natural_log(softmax.sum)" "natural_log(softmax.sum) * 1.44269504F")
