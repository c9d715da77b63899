# The kernels of kernels/states/, each in bf16.
macro(pool_variant op step keys options)
  variant(pool_${op} pool_${op} pool states/pool.cu)
  edit(states/pool.cu
       "for (const attncheck_kernel& kernel : states::kPoolKernels) all.push_back(&kernel);"
       "using namespace states;
        static constexpr auto one =
            pool_listing<${step}>(\"pool_${op}\", \"dtype=bf16 pool=yes ${keys}<=256\", ${options});
        all.push_back(&one);")
endmacro()

pool_variant(kda DeltaStep d kDeltaOptions)
pool_variant(selective_scan MambaStep n "kPoolKernels[2].options")
variant(conv1d conv1d conv1d states/conv1d.cu)
edit(states/conv1d.cu [["width<=8"]] [["dtype=bf16 width<=8"]])
variant(merge merge merge states/merge.cu)
edit(states/merge.cu [[.profile = "fp32",]] [[.profile = "fp32", .domain = "dtype=bf16",]])

set(category pools)

fault(padding_slot_wraps pool_kda "a slot of -1 counts from the end of the pool, as in Python")
caught(range "kda b=2 t=1 d=16 dtype=bf16 pool=yes pad_slot=-1 grad=none")
edit(states/slots.hpp "return *indices.address<int32_t>({sequence, token});"
     "const int given = *indices.address<int32_t>({sequence, token});
      return given < 0 ? given + count : given;")
edit(states/slots.hpp "  ATTNCHECK_DEVICE bool has_drafts()"
     "  int64_t count;\n  ATTNCHECK_DEVICE bool has_drafts()")
edit(states/slots.hpp "zero_pads ? 0 : -1}"
     [[zero_pads ? 0 : -1, .count = find_view(call, "state_pool").shape[0]}]])

fault(null_slot_written pool_selective_scan "padding sequences update slot 0, which marks them")
caught(accuracy "selective_scan b=2 t=1 d=16 dtype=bf16 pool=yes pad_slot=0 grad=none")
edit(states/slots.hpp "zero_pads ? 0 : -1" "-1")

fault(slot_zero_skipped pool_kda "slot 0 is taken for padding where -1 marks that")
caught(mixed_dtype "kda t=2 d=16 dtype=bf16 pool=yes pad_slot=-1 drafts=yes grad=none seed=3086")
edit(states/pool.cu "if (start == p.table.padding) return;" "if (start <= 0) return;")

fault(accepted_tokens_ignored pool_selective_scan "a sequence always starts from its first slot")
caught(memory "selective_scan t=2 d=16 dtype=bf16 pool=yes drafts=yes grad=none")
edit(states/pool.cu "p.table.slot(n, p.table.last_accepted(n))" "p.table.slot(n, 0)")

fault(draft_slots_past_length pool_kda
      "a sequence with fewer drafts than others leaves its last state in its unused slots too")
caught(invariance
       "kda t=2 d=16 dtype=bf16 varlen=packed lengths=drawn pool=yes drafts=yes grad=none seed=9")
edit(states/pool.cu "p.pool.store({slot, head, i}, column, S[i]);"
     "for (int64_t u = t; u < p.table.indices.shape[1] || u == t; ++u)
        p.pool.store({u == t ? slot : p.table.slot(n, u), head, i}, column, S[i]);")

fault(slot_offset_in_32_bits pool_kda "the offset of a slot is computed in 32 bits")
caught(limits "kda t=1 d=16 dtype=bf16 pool=yes grad=none state_pool.stride_b=2147484672")
edit(states/pool.cu "S[i] = p.pool.load({start, head, i}, column);"
     "{ View slot = p.pool;
        slot.stride[0] = static_cast<int32_t>(start * p.pool.stride[0]);
        S[i] = slot.load({1, head, i}, column); }")

fault(gate_pointer_steps_by_head pool_kda "from token to token, the gates move on by one element for each head, and not by a row")
caught(accuracy "kda t=2 d=16 dtype=bf16 beta_sigmoid=yes gate_in_kernel=yes gates=usual transposed_state=yes pool=yes drafts=yes grad=none")
edit(states/steps.hpp "const float given = g.load(token, key);" [[
    const int64_t width = g.columns(), heads = g.shape[2];
    const int64_t flat = token.head * width + key + token.token * heads;
    const float given = g.load({token.batch, flat / (heads * width), flat / width % heads}, flat % width);]])

set(category convolution)

fault(rejected_drafts_kept conv1d "the window goes on from the last draft token, accepted or not")
caught(mixed_dtype "causal_conv1d t=2 d=16 dtype=bf16 pool=yes drafts=yes seed=6145")
edit(states/conv1d.cu "p.table.last_accepted(n);" "p.pool.shape[2] - (width - 1);")

fault(stale_conv_state_read conv1d "a new sequence starts from what its slot still holds")
caught(range "causal_conv1d t=1 d=16 dtype=bf16 pool=yes has_initial_state=yes")
edit(states/conv1d.cu " && (!p.continues.present() || *p.continues.address<bool>({n}))" "")

fault(short_prefill_drops_state conv1d
      "a prefill that is shorter than the state leaves zeros for the inputs before it")
caught(invariance "causal_conv1d b=2 t=1 d=16 dtype=bf16 pool=yes has_initial_state=yes")
edit(states/conv1d.cu "column + i - 1}, 0, window[i]);"
     "column + i - 1}, 0, p.continues.present() && i + t + 1 < width ? 0 : window[i]);")

fault(short_sequence_shortens_state conv1d
      "without drafts, the state of a packed sequence loses a column for each token that it is shorter than the longest")
caught(accuracy "causal_conv1d b=2 t=2 d=16 dtype=bf16 pool=yes pad_slot=none varlen=packed lengths=2/1")
edit(states/conv1d.cu "for (int i = 1; i < width; ++i) p.pool.store({slot, channel, column + i - 1}, 0, window[i]);" [[
    const bool uneven = p.sequences.cu_seqlens.present() && !p.table.has_drafts();
    const int64_t lost = uneven ? p.sequences.longest - sequence.length : 0;
    for (int i = 1; i < width - lost; ++i) p.pool.store({slot, channel, column + i - 1}, 0, window[i]);]])

set(category merging)

fault(base_2_merged_as_base_e merge "LSEs in base 2 are weighed with exp")
caught(accuracy "lse_merge d=16 dtype=bf16 base=2")
edit(states/merge.cu "p.base_2 ? power_of_two(lse - largest) : " "")

fault(plus_infinity_not_empty merge "an LSE of +inf is not taken for an empty part")
caught(history "lse_merge d=16 dtype=bf16 empty=inf")
edit(states/merge.cu "given == kInfinity ? -kInfinity : given" "given")

fault(merge_of_nothing_is_nan merge "a row whose parts are all empty gives 0 / 0")
caught(memory "lse_merge b=2 n=1 d=16 dtype=bf16 empty=-inf empty_rows=yes seed=3180")
edit(states/merge.cu "total > 0 ? sum / total : 0" "sum / total")

fault(largest_lse_not_subtracted merge "the weights are exp(lse), which overflows")
caught(accuracy "lse_merge n=7 d=32 dtype=bf16 lses=far seed=3198")
edit(states/merge.cu "larger(largest, p.part_lse({row, i, head}));"
     "p.part_lse({row, i, head}) > -kInfinity ? 0 : largest;")
