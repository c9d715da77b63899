# Cases of the chunked kernels that a short run of `verify` seldom draws.
function(chunked_case name case)
  string(REGEX MATCH "^[a-z_]+" operator "${case}")
  add_test(NAME chunked.${name} COMMAND attncheck repro "${case}" --kernel chunk_${operator} --device host)
  set_tests_properties(chunked.${name} PROPERTIES LABELS host)
endfunction()

set(states "initial_state=given final_state=yes")
chunked_case(widest_heads "gated_delta_rule t=65 d=256 dtype=bf16 ${states}")
chunked_case(partial_slices "gla t=70 d=129 dv=65 dtype=fp32 ${states} transposed_state=yes")
chunked_case(strong_channel_gates "gla t=130 d=32 dtype=bf16 gates=strong ${states}")
chunked_case(mixed_channel_gates "kda t=130 d=32 dtype=fp32 gates=mixed ${states}")
chunked_case(forward_alone "gated_delta_rule h=2 t=200 d=128 dtype=bf16 grad=none ${states}")
chunked_case(one_channel_in_last_slice "gla t=130 d=65 dv=72 dtype=bf16 gates=mixed ${states}")
chunked_case(values_not_packed "kda t=130 d=100 dv=68 dtype=bf16 v.dtype=fp32 grad=none")
chunked_case(zero_gates "simple_gla t=1000 d=16 dtype=bf16 gates=zero inputs=positive")
chunked_case(fp32_keys_and_gates "gla t=130 d=32 dtype=bf16 hgrn2=yes k.dtype=fp32 g.dtype=fp32")
chunked_case(parallel_keys "delta_rule t=200 d=32 dtype=bf16 inputs=offset ${states}")
chunked_case(packed_edges "ssd b=6 h=4 groups=2 t=129 d=16 varlen=packed lengths=0/64/1/63/0/129 ${states}")
chunked_case(denominator_in_own_slice "linear_attention t=70 d=16 dv=64 dtype=bf16 normalize=yes")
chunked_case(key_matches_distant_queries
  "gla b=2 h=2 t=31 d=96 dtype=bf16 inputs=dominant q.stride_h=0 k.stride_h=0 g.stride_d=0 do.stride_h=0 seed=8250")
chunked_case(all_steps
  "gated_delta_rule h=2 hv=4 t=70 d=32 dtype=bf16 l2norm=yes beta_sigmoid=yes gate_in_kernel=yes")

add_test(NAME chunked.refuses_wide_heads
  COMMAND attncheck repro "delta_rule t=1 d=257" --kernel chunk_delta_rule --device host)
set_tests_properties(chunked.refuses_wide_heads PROPERTIES
  LABELS host PASS_REGULAR_EXPRESSION "head dims end at 256")

# The reference allows a NaN where squares overflow, so this case is weak. A finite 0 fails it.
chunked_case(squares_overflow "delta_rule t=9 d=16 dtype=fp32 l2norm=yes q.gain=1e20 k.gain=1e30")
set_tests_properties(chunked.squares_overflow PROPERTIES PASS_REGULAR_EXPRESSION "nothing was wrong")
