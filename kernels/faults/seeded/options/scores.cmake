# Faults in the softcap, in ALiBi and in sinks.

fault(softcap_derivative_left_out training "dQ and dK lack the factor 1 - tanh^2")
caught(mixed_dtype "softmax_attention tq=1 tk=2 d=32 dtype=fp16 softcap=15 seed=1274")
edit(softmax/pairs.hpp "d_score * score.derivative" "d_score")

fault(softcap_after_bias inference "the bias is added before the softcap")
caught(invariance "softmax_attention tq=1 d=32 dtype=bf16 softcap=30 bias=shared grad=none seed=6491")
edit(softmax/pairs.hpp "{.value = scaled}" "{.value = scaled + bias}")
edit(softmax/pairs.hpp "score.value += bias;" "")

fault(slope_of_kv_head inference "ALiBi's slopes are indexed by the KV head")
caught(accuracy "softmax_attention hq=2 hkv=1 tq=1 tk=2 d=16 dtype=bf16 alibi=standard grad=none")
edit(softmax/options.hpp "  bool any;" "  int64_t group;\n  bool any;")
edit(softmax/options.hpp "  return o;" "  o.group = problem.group;\n  return o;")
edit(softmax/pairs.hpp "slopes.load({pair.head," "slopes.load({pair.head / options.group,")

fault(alibi_aligned_top_left inference "ALiBi's distance ignores tk - tq")
caught(accuracy "softmax_attention tq=1 tk=2 d=16 dtype=bf16 alibi=standard grad=none")
edit(softmax/pairs.hpp "pair.query + sequence.position - pair.key" "pair.query - pair.key")

fault(sink_scaled inference "a sink is multiplied by the scale, like a product")
caught(accuracy "softmax_attention tq=1 d=16 dtype=bf16 sinks=yes grad=none")
edit(softmax/pairs.hpp "bool counts)" "bool counts, float scale)")
edit(softmax/pairs.hpp "sink = options.sinks" "sink = scale * options.sinks")
edit(softmax/flash/forward.hpp "lane_index() % kQuad == 0);" "lane_index() % kQuad == 0, problem.scale);")

fault(dsinks_of_last_sequence training "each sequence overwrites dsinks")
caught(accuracy "softmax_attention b=2 tq=1 d=16 dtype=fp16 sinks=yes")
edit(softmax/deltas.hpp "const int64_t queries =" "sum = 0;\n    const int64_t queries =")
