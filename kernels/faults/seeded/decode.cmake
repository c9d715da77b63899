# Faults of the decoding kernels. A variant is one of the two, with blocks of 4 rows.
macro(decode_variant name kernel other)
  variant(${name} ${kernel} decode decode/decode.cu)
  edit(decode/decode.cu "launch_attend<Pair, 1, 4, 8>" "launch_attend<Pair, 4>")
  edit(decode/decode.cu "decode::describe<decode::${other}>()" "{.name = \"\"}")
endmacro()

decode_variant(decode_fp32 decode_fp32 HalfPair)
decode_variant(decode_fp16 decode_fp16 FloatPair)

set(category decoding)

fault(decode_rows_in_wrong_order decode_fp16 "with 2 to 8 queries, results are written as [head, token]")
caught(accuracy "softmax_attention hq=2 hkv=1 tq=2 tk=1 d=16 dtype=fp16 grad=none")
edit(decode/splits.hpp "const Row row = queries.row(token, head);" [[
  const int64_t index = head * queries.length + token;
  const Row row = queries.row(index / p.hq, index % p.hq);]])

fault(decode_reduction_without_body decode_fp16 "the sum across lanes leaves each lane its own part of q.k")
caught(accuracy "softmax_attention tq=1 tk=2 d=16 dtype=fp16 grad=none")
edit(decode/attend.hpp "sum_of_quarters(parts[0], parts[1])" "parts[quarter_index() % 2]")

fault(decode_barrier_missing decode_fp32 "a warp takes the softmax before the others have stored their products")
caught(accuracy "softmax_attention tq=2 tk=1 d=128 dv=16 dtype=bf16 grad=none k.dtype=q8_0")
edit(decode/attend.hpp "block_barrier();  // The products are whole." "")

fault(decode_divergent_barrier decode_fp16 "warps whose threads all lie past V's pairs of columns skip the last barrier")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16 grad=none")
edit(decode/attend.hpp "block_barrier();  // The output is whole."
     "if (2 * kWarpSize * warp_index() < p.v.width) block_barrier();")

fault(decode_fp16_accumulator decode_fp32 "the fp32 kernel keeps the sum of weighted values in fp16, and divides last")
caught(accuracy "softmax_attention tq=1 tk=2 d=32 dv=16 dtype=bf16 grad=none")
edit(decode/attend.hpp "mass.share(weights[0])" "weights[0]")
edit(decode/attend.hpp "mass.share(weights[1])" "weights[1]")
edit(decode/attend.hpp "mass.share(earlier)" "mass.weight(before.max)")
edit(decode/attend.hpp "shared.output(p)[c / 2].row[r][c % 2]"
     "shared.mass[r].share(shared.output(p)[c / 2].row[r][c % 2])")
edit(decode/attend.hpp "output[1], high));" [[output[1], high));
    const HalfPair rounded = HalfPair::of(output[0], output[1]);
    output = Pair::of(rounded[0], rounded[1]);]])

fault(decode_window_from_last_row decode_fp16 "tiles before the last query's window are skipped for all queries")
caught(range "softmax_attention tq=2 tk=65 d=16 dtype=fp16 window_left=0 grad=none")
edit(decode/attend.hpp "task.query(p, 0).position - p.left" "task.query(p, task.rows - 1).position - p.left")

fault(alibi_drops_window decode_fp16 "with ALiBi, the left window is ignored")
caught(accuracy "softmax_attention hq=2 tq=8 tk=32 d=64 dtype=fp16 causal=bottom_right window_left=7 alibi=standard grad=none")
edit(decode/problem.hpp "p.scale_alone = " "if (p.slopes.present()) p.left = kUnbounded;\n  p.scale_alone = ")

set(category paging)

fault(page_table_of_first_sequence decode_fp16 "every sequence reads the first row of the page table")
caught(accuracy "softmax_attention b=2 tq=1 d=16 dtype=fp16 page=32 grad=none")
edit(decode/problem.hpp "read_index(block_table, span.batch, key / page)" "read_index(block_table, 0, key / page)")

fault(page_boundary_inside_tile decode_fp16 "the page is looked up once for a whole tile")
caught(range "softmax_attention tq=1 tk=65 d=16 dtype=fp16 page=32 grad=none seed=7421")
edit(decode/slab.hpp "Row row = p.key_row(tile.span, tile.first + key, tile.head);" [[
    Row row = p.key_row(tile.span, tile.first, tile.head);
    row.token += key;]])
edit(decode/slab.hpp "p.page == 0 ?" "true ?")

fault(page_size_power_of_two decode_fp32 "a key's slot in its page is found with a bit mask")
caught(range "softmax_attention tq=1 tk=4 d=16 dtype=bf16 page=3 grad=none")
edit(decode/problem.hpp "key % page" "key & (page - 1)")

fault(stale_slots_weighted_by_zero decode_fp16 "the unused slots of a cache's last tile are read, and weighted by 0")
caught(determinism "softmax_attention tq=1 tk=10 d=16 dtype=fp16 varlen=padded lengths_k=drawn unused=poison grad=none")
set(slots "count_below(p.keys.used.present() ? p.keys.most : tile.span.length, tile.first, kTileKeys)")
edit(decode/slab.hpp "kRunKeys, tile.count)" "kRunKeys, ${slots})")
edit(decode/attend.hpp "add_values<decltype(type)>(shared, p, slab, tile.count,"
     "add_values<decltype(type)>(shared, p, slab, ${slots},")

set(category splits)

fault(combine_ignores_maximum decode_fp16 "splits are weighted by their sums, as if all had one maximum")
caught(determinism "softmax_attention tq=1 d=16 dtype=fp16 sinks=yes grad=none")
edit(decode/splits.hpp "total.sum += total.weight(parts[s]);" "total.sum += parts[s].sum;")
edit(decode/splits.hpp "rounded_product(total.weight(parts[s]), inverse_sum)" "rounded_product(parts[s].sum, inverse_sum)")

fault(combine_stops_at_32_splits decode_fp32 "the combine step sums the weights of the first 32 splits only")
caught(limits "softmax_attention tq=1 tk=8650 d=16 dtype=bf16 grad=none seed=5534")
edit(decode/splits.hpp "s < params.splits; ++s) total.sum" "s < smaller(params.splits, kWarpSize); ++s) total.sum")

fault(empty_split_output_read decode_fp16 "the unwritten output of an empty split is read, and weighted by 0")
caught(determinism "softmax_attention tq=1 d=16 dtype=fp16 varlen=padded lengths_k=drawn grad=none seed=2979")
edit(decode/splits.hpp "parts[s].sum == 0 ? 0 : " "")
edit(decode/attend.hpp "params.outputs[part * width + c] = 0;" "{}")

fault(split_size_rounded_down decode_fp16 "keys that do not fill a split are lost")
caught(limits "softmax_attention tq=1 tk=3 d=16 dtype=fp16 splits=2 grad=none")
edit(decode/splits.hpp "ceil_div(length, p.splits)" "larger(1, length / p.splits)")

fault(sink_in_every_split decode_fp16 "the sink joins the denominator once for each split")
caught(determinism "softmax_attention tq=1 tk=2 d=16 dtype=fp16 sinks=yes splits=16 grad=none")
edit(decode/splits.hpp "total.sum = total.weight(sink);" "total.sum = larger(1, params.splits) * total.weight(sink);")

fault(splits_follow_longest_sequence decode_fp32 "a kernel that promises equal bits sizes its splits by the longest sequence")
caught(invariance "softmax_attention b=2 hq=2 hkv=1 tq=8 tk=177 d=32 dtype=bf16 varlen=padded lengths_k=drawn splits=2 grad=none v.dtype=q4_0 seed=7217")
edit(decode/attend.hpp "split_keys(p, task.keys.length)" "split_keys(p, p.keys.most)")

set(category caches)

fault(q4_nibbles_interleaved decode_fp16 "a byte of q4_0 is taken to hold neighbouring values")
caught(determinism "softmax_attention tq=1 d=32 dtype=fp16 grad=none v.dtype=q4_0")
edit(decode/cache.hpp "byte(block + 2 + i % 16) >> (i / 16 * 4)" "byte(block + 2 + i / 2) >> (i % 2 * 4)")

fault(q4_offset_of_7 decode_fp16 "q4_0 is centred on 7")
caught(determinism "softmax_attention tq=1 d=32 dtype=fp16 grad=none v.dtype=q4_0")
edit(decode/cache.hpp "(nibble - 8)" "(nibble - 7)")

fault(step_of_first_block decode_fp16 "every quantised block takes the step of its row's first")
caught(accuracy "softmax_attention tq=1 d=64 dtype=fp16 grad=none v.dtype=q8_0")
edit(decode/cache.hpp "byte(block) | byte(block + 1) << 8" "byte(0) | byte(1) << 8")

fault(fp8_subnormals_flushed decode_fp32 "subnormal fp8 values become 0")
caught(invariance "softmax_attention tq=1 d=16 dtype=bf16 grad=none v.dtype=fp8")
edit(decode/cache.hpp "magnitude = byte & 0x7f;" "magnitude = (byte & 0x78) == 0 ? 0 : byte & 0x7f;")

fault(v_scale_from_k decode_fp16 "V is multiplied by k_scale")
caught(invariance "softmax_attention tq=1 d=16 dtype=fp16 v_scale=0.046875 grad=none v.dtype=fp8")
edit(decode/problem.hpp [[real("v_scale")]] [[real("k_scale")]])
