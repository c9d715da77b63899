# Faults that appear only at the shapes at which models are trained and served. None shows with up
# to 8 sequences, 16 heads and 512 tokens. Heuristics assume an H100, with 132 multiprocessors.

set(category scale)

# The flash kernel without options.

fault(last_l2_section_taken_as_full bf16
      "causal heads run in sections whose K and V fit in 32 MB of L2, and a shorter last section loses query tiles")
caught(accuracy "softmax_attention hq=5 tq=129 tk=8200 d=16 dtype=bf16 causal=bottom_right grad=none")
edit(softmax/flash/forward.hpp "const int64_t block = block_index().x;" [[
  int64_t block = block_index().x;
  const int64_t heads = problem.batch * problem.hq;
  const int64_t head_bytes = larger<int64_t>(1, problem.mask.tk) * 2 * D * sizeof(T);
  int64_t section = problem.group;
  for (int64_t bytes = 2 * head_bytes; bytes <= 32 << 20; bytes *= 2) section *= 2;
  if (problem.mask.diagonal < problem.mask.tk && heads > section) {
    const int64_t within = block % (section * query_tiles);
    const int64_t own = block / (section * query_tiles) * section + within % section;
    if (own >= heads) return;
    block = own * query_tiles + within / section;
  }]])

fault(persistent_blocks_lack_barrier fp16
      "above four waves of 264 blocks the forward pass is persistent, and a block loads its next queries over results that are still leaving")
caught(accuracy "softmax_attention b=34 hq=32 hkv=8 tq=8 d=16 dtype=fp16 grad=none")
edit(softmax/flash/forward.hpp "ATTNCHECK_KERNEL void forward_kernel(const Params p) {"
     "ATTNCHECK_DEVICE void process_block(const Params& p, int64_t block) {")
edit(softmax/flash/forward.hpp "const int64_t block = block_index().x;" "")
edit(softmax/flash/forward.hpp "void run_forward(Queue& queue, const Params& p) {" [[
ATTNCHECK_KERNEL void forward_kernel(const Params p) {
  const int64_t blocks = p.options.sequences * p.problem.hq *
                         ceil_div(p.options.queries.most, ForwardTiles<T, D, S>::kQueries);
  const int64_t step = blocks > 4 * 264 ? 264 : blocks;
  for (int64_t block = block_index().x; block < blocks; block += step) process_block<T, D, S>(p, block);
}

template <class T, int D, class S>
void run_forward(Queue& queue, const Params& p) {]])
edit(softmax/flash/forward.hpp ".grid = {blocks}" ".grid = {blocks > 4 * 264 ? 264 : blocks}")

fault(group_quarters_rounded_down bf16
      "with 2048 queries or more and fewer blocks than multiprocessors, the backward pass takes a group in quarters and loses the heads left over")
caught(accuracy "softmax_attention hq=5 hkv=1 tq=2048 tk=16 d=16 dtype=bf16")
edit(softmax/flash/backward.hpp "const int64_t head_end = (key.head + 1) * problem.group;" [[
  const bool underfilled = problem.batch * problem.hkv * p.splits < 132 && mask.tq >= 2048;
  const int64_t parts = underfilled ? smaller<int64_t>(4, problem.group) : 1;
  const int64_t head_end = key.head * problem.group + problem.group / parts * parts;]])

# The flash kernel with options.

fault(mixed_batch_taken_for_decoding inference
      "more than 32 packed sequences that average under 16 queries get one query tile each, even a prefill among them")
caught(accuracy "softmax_attention b=40 tq=65 tk=80 d=16 dtype=bf16 causal=bottom_right varlen=packed lengths_q=65/1/1/1/1/1/1/1 grad=none")
edit(softmax/flash/forward.hpp "// What a warp keeps of its queries." [[
ATTNCHECK_ANYWHERE int64_t planned_queries(const Params& p) {
  const Options& options = p.options;
  const bool decoding = options.queries.offsets.present() && options.sequences > 32 &&
                        p.problem.q.shape[1] < kPiece * options.sequences;
  return decoding ? kPiece : options.queries.most;
}]])
edit(softmax/flash/forward.hpp "ceil_div(p.options.queries.most, kQueries)" "ceil_div(planned_queries(p), kQueries)")
edit(softmax/flash/forward.hpp "ceil_div(p.options.queries.most, Tiles::kQueries)"
     "ceil_div(planned_queries(p), Tiles::kQueries)")

fault(long_window_unmasked_early inference
      "in a window of 1024 keys or more, a tile skips the left mask as soon as the warp's first query sees all of it")
caught(accuracy "softmax_attention tq=16 tk=1103 d=16 dtype=bf16 causal=bottom_right window_left=1023 grad=none inputs=peaked")
edit(softmax/flash/forward.hpp "score_tile(s[0], sequence, problem.scale, corner, keys);" [[
    Options options = sequence.options;
    const bool inside = corner.key >= corner.query + sequence.position - options.left;
    if (options.left + 1 >= 16 * kKeys && inside) options.left = kUnbounded;
    score_tile(s[0], {options, sequence.index, sequence.queries, sequence.keys, sequence.position},
               problem.scale, corner, keys);]])

fault(packed_key_start_in_16_bits training
      "the backward pass keeps the first key of a packed sequence in 16 bits")
caught(accuracy "softmax_attention b=33 tq=1 tk=2048 d=16 dtype=fp16 varlen=packed grad=q")
edit(softmax/flash/backward.hpp "const Sequence sequence = sequence_of(p.options, share.key.batch);" [[
    Sequence sequence = sequence_of(p.options, share.key.batch);
    sequence.keys.first = static_cast<uint16_t>(sequence.keys.first);]])

# The decoding kernels.

fault(page_table_of_4096_entries decode_fp32 "a sequence's page table has room for 4096 pages, and later ones wrap round")
caught(accuracy "softmax_attention tq=1 tk=4608 d=16 dtype=bf16 page=1 grad=none")
edit(decode/problem.hpp "span.batch, key / page)" "span.batch, key / page % 4096)")

fault(full_gpu_launches_fewer_splits decode_fp32
      "once sequences x KV heads fill the multiprocessors, at most 8 splits are launched, but they keep their size")
caught(accuracy "softmax_attention b=17 hq=8 tq=1 tk=2112 d=16 dtype=bf16 grad=none")
edit(decode/splits.hpp "smaller<int64_t>(kMostSplits,"
     "smaller<int64_t>(p.batch * p.hkv >= 132 ? 8 : kMostSplits,")

fault(wide_group_rounded_down decode_fp16
      "a group of more than 16 query heads is launched in slices of 16, whose number is rounded down")
caught(accuracy "softmax_attention hq=20 hkv=1 tq=1 tk=2 d=16 dtype=fp16 grad=none")
edit(decode/attend.hpp "ceil_div(p.queries.most * p.group, rows)"
     "ceil_div(p.queries.most * (p.group > 16 ? p.group / 16 * 16 : p.group), rows)")

fault(split_size_and_count_both_capped decode_fp32
      "a split holds at most 2048 keys and there are at most 64, so keys past 131072 are lost")
caught(accuracy "softmax_attention tq=1 tk=140000 d=16 dtype=bf16 grad=none")
edit(decode/splits.hpp "round_up(ceil_div(length, kMostSplits), kTileKeys)"
     "smaller<int64_t>(2048, round_up(ceil_div(length, kMostSplits), kTileKeys))")

# The linear family.

fault(large_batch_step_mispairs_heads recurrent_gated_delta_rule
      "the path for one token of 32 sequences or more gives value head i the keys of head i % h")
caught(accuracy "gated_delta_rule b=32 h=2 hv=4 t=1 d=16 dtype=bf16 grad=none")
edit(recurrent/gated.hpp "Row key_row(Token t) const {" [[Row key_row(Token t) const {
    if (scan.sequences.longest == 1 && scan.sequences.count >= 32) {
      return {t.row.batch, t.row.token, t.row.head % k.shape[2]};
    }]])

fault(checkpoints_wrap_at_128 recurrent_gated_delta_rule
      "the state is saved at least every 64 tokens for the backward pass, in a table of 128 that longer sequences overwrite")
caught(accuracy "gated_delta_rule t=8256 d=16 dtype=bf16")
edit(recurrent/scan.hpp "s.stretches = ceil_div(" [[s.interval = smaller<int64_t>(s.interval, 64);
  s.stretches = ceil_div(]])
edit(recurrent/scan.hpp "s.checkpoints, s.stretches, stretch)" "s.checkpoints, s.stretches, stretch % 128)")
