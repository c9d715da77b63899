# Faults with sequences of different lengths.

fault(keys_at_query_offsets inference "packed keys are found through the offsets of the queries")
caught(determinism "softmax_attention tq=1 d=16 dtype=bf16 varlen=packed lengths_k=drawn grad=none seed=6129")
edit(softmax/options.hpp "cu_seqlens_k" "cu_seqlens_q")

fault(diagonal_of_longest_sequence inference "every sequence has the diagonal of the longest lengths")
caught(memory "softmax_attention tq=25 tk=1 d=64 dtype=bf16 window_right=7 varlen=packed lengths_q=drawn grad=none")
edit(softmax/sequence.hpp "keys.length - queries.length" "options.keys.most - options.queries.most")

fault(empty_sequence_has_a_token inference "a packed sequence is taken to have at least one token")
caught(determinism "softmax_attention b=2 tq=1 d=16 dtype=bf16 varlen=packed lengths_k=drawn grad=none seed=6129")
edit(softmax/sequence.hpp ".length = end - first" ".length = larger<int64_t>(1, end - first)")

fault(padded_slots_read inference "a padded sequence's unused slots are read, and weighted by 0")
caught(accuracy "softmax_attention tq=1 tk=2 d=16 dtype=bf16 varlen=padded lengths_k=same unused=poison grad=none")
edit(softmax/flash/forward.hpp "  const auto prefetch" [[
  const int64_t slots = p.options.keys.used.present() ? p.options.keys.most : mask.tk;
  const auto prefetch]])
edit(softmax/flash/forward.hpp "count_below(block_key_end, key, kKeys)" "count_below(slots, key, kKeys)")
edit(softmax/flash/forward.hpp "count_below(warp_key_end, key, kKeys)"
     "key < warp_key_end ? count_below(slots, key, kKeys) : 0")

fault(sequence_start_in_32_bits training "the offset at which a sequence starts is an int32")
caught(limits "softmax_attention b=5 hq=3 tq=33 tk=2 d=16 dtype=fp16 dk.stride_b=1073741928 seed=1332")
edit(softmax/sequence.hpp "const int64_t elements =" "const int32_t elements =")

fault(backward_trusts_zero_keys training "the backward pass leaves the keys that pad a tile unmasked, since they are 0")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16 bias=per_batch")
edit(softmax/flash/options.hpp "  Accumulator<Queries> local[2]" [[
  Sequence padded = sequence;
  padded.keys.length = round_up(sequence.keys.length, kPiece);
  Accumulator<Queries> local[2] ]])
edit(softmax/flash/options.hpp "gradient_of<kWeights>(sequence," "gradient_of<kWeights>(padded,")

fault(tile_size_follows_tokens inference "a batch-invariant kernel takes other tiles once a call has more than 10 queries")
caught(invariance "softmax_attention tq=11 tk=94 d=40 dtype=bf16 grad=none seed=706")
edit(softmax/flash/forward.hpp "constexpr int kKeys = Tiles::kKeys;"
     "const int kKeys = p.problem.q.shape[0] * p.problem.q.shape[1] > 10 ? 64 : 16;")
