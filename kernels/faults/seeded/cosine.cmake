# The cosine kernel in one precision, and its faults.
macro(cosine_variant dtype precision element)
  variant(cosine_${dtype} cosine cosine cosine/cosine.cu)
  foreach(other Fp32 Fp16 Bf16)  # the space keeps a later edit from matching an earlier one
    edit(cosine/cosine.cu "kVariant<${other}>" "kVariant<${precision} >")
  endforeach()
  edit(cosine/cosine.cu "d<=128 dv<=128" "dtype=${dtype} d<=128 dv<=128")
  edit(cosine/cosine.cu "  return nullptr;"
       "  return p.o.element == Element::${element} ? nullptr : \"this variant is not compiled\";")
endmacro()

cosine_variant(fp32 Fp32 kFloat)
cosine_variant(fp16 Fp16 kHalf)
cosine_variant(bf16 Bf16 kBfloat16)

set(category cosine)

fault(cosine_key_groups_ignored cosine_bf16 "K is normalised whole, whatever `groups` says")
caught(accuracy "cosine_attention tq=1 tk=2 d=16 dtype=bf16 groups=4")
edit(cosine/forward.hpp "p.keys.unit, problem.groups" "p.keys.unit, 1")

fault(cosine_radial_gradient_kept cosine_bf16 "dQ and dK take the norm to be a constant")
caught(accuracy "cosine_attention tq=1 tk=2 d=16 dtype=bf16")
edit(cosine/normalise.hpp "multiply_add(-group.unit(p.x, c), along, dy[c])" "dy[c]")

fault(cosine_dq_one_percent_large cosine_bf16 "dQ is 1% too large")
caught(accuracy "cosine_attention hq=4 tq=61 d=128 dtype=bf16 scale=1")
edit(cosine/backward.hpp "0, dq, [&](float* at, float x) { *at = x"
                         "0, dq, [&](float* at, float x) { *at = 1.01F * x")

fault(cosine_no_epsilon cosine_bf16 "a zero vector is divided by its norm")
caught(range "cosine_attention tq=1 d=16 dtype=bf16 inputs=zeros")
edit(cosine/normalise.hpp "larger(norm, kLeastNorm)" "norm")

fault(cosine_zero_vector_gradient cosine_fp16 "a zero vector's gradient is divided by 1e-12")
caught(range "cosine_attention tq=1 d=16 dv=32 dtype=fp16 inputs=zeros")
edit(cosine/normalise.hpp "group.norm < kLeastNorm ? 0 : across / group.norm"
                          "across / larger(group.norm, kLeastNorm)")

fault(cosine_fixed_shift cosine_fp16 "the weights are exp(score - scale), which groups overflow")
caught(accuracy "cosine_attention tq=1 tk=2 d=48 dtype=fp16 groups=3 inputs=dominant")
edit(cosine/forward.hpp "max_across<kQuad>(top[i])" "problem.scale")
edit(cosine/cosine.cu "+cast_operands" "+cast_operands+fixed_shift")

fault(cosine_denominator_clamped cosine_bf16
      "the sum of exp(score - scale) is kept above 1e-10, which a large scale undercuts")
caught(accuracy "cosine_attention tq=1 d=16 dtype=bf16 groups=8")
edit(cosine/forward.hpp "max_across<kQuad>(top[i])" "problem.scale")
edit(cosine/forward.hpp "softmax[i].inverse_sum()" "1 / larger(softmax[i].sum, 1e-10F)")
edit(cosine/cosine.cu "+cast_operands" "+cast_operands+fixed_shift")

fault(cosine_bias_axis cosine_fp16 "a bias for each sequence is taken to be the first one's")
caught(invariance "cosine_attention b=2 tq=1 tk=2 d=32 dv=16 dtype=fp16 bias=per_batch seed=9084")
edit(cosine/problem.hpp "bias.load(pair.query, key)"
                        "bias.load({0, pair.query.token, pair.query.head}, key)")

fault(cosine_dbias_not_summed cosine_fp16 "dbias holds only the last head or sequence to share it")
caught(accuracy "cosine_attention b=2 tq=1 tk=3 d=16 dtype=fp16 bias=per_head")
edit(cosine/backward.hpp "*sum += x;" "*sum = x;")

fault(cosine_backward_unmasked cosine_fp16 "the backward pass is not given the key mask")
caught(accuracy "cosine_attention tq=1 tk=4 d=16 dtype=fp16 mask=keys")
edit(cosine/cosine.cu "  const Problem problem = read_problem(call);\n  const Variant" [[
  Problem problem = read_problem(call);
  if (Pass == &Variant::backward) problem.mask = {};
  const Variant]])

fault(cosine_shared_head_not_summed cosine_fp16 "a shared KV head's gradients come from one head")
caught(accuracy "cosine_attention hq=2 hkv=1 tq=1 d=16 dtype=fp16")
edit(cosine/backward.hpp "i < problem.heads_per_kv" "i < 1")

fault(cosine_causal_top_left cosine_bf16 "the causal mask is aligned top-left")
caught(accuracy "cosine_attention tq=1 tk=2 d=16 dtype=bf16 causal=bottom_right")
edit(cosine/problem.hpp "causal ? tk - tq : tk" "causal ? 0 : tk")

fault(cosine_third_term_dropped cosine_fp32 "fp32 products stop at the second bf16 term")
caught(range "cosine_attention tq=1 d=16 dtype=fp32 inputs=zeros")
edit(cosine/terms.hpp "int order = P::kTerms - 1" "int order = 1")

fault(cosine_narrow_heads_not_dispatched cosine_fp16 "a head dim below 32 is accepted, and has no kernel")
caught(range "cosine_attention tq=1 d=1 dtype=fp16")
edit(cosine/forward.hpp "  normalise<P>(queue, {problem.q" [[
  if (problem.q.columns() < 32) queue.error = "no kernel for this head dim";
  normalise<P>(queue, {problem.q]])

fault(cosine_fp16_backward_not_built cosine_fp16 "fp16 is accepted, and has no backward kernel")
caught(accuracy "cosine_attention tq=1 d=16 dtype=fp16")
edit(cosine/backward.hpp "  launch_rowwise(queue, upstream_kernel" [[
  if (std::is_same_v<P, Fp16>) queue.error = "no kernel image is available";
  launch_rowwise(queue, upstream_kernel]])

fault(cosine_norm_overflows cosine_fp16 "the sum of squares has only the range of fp16")
caught(range "cosine_attention tq=2 tk=3 d=32 dtype=fp16 inputs=huge")
edit(cosine/normalise.hpp "overflows ? shrunk : plain" "plain < 65520 ? plain : kInfinity")
