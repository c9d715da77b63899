# Faults of the serving kernel.
variant(serving serving serving serving/serving.cu)
edit(serving/serving.cu "written to be read" "as a plugin")

set(category serving)

fault(freed_pages_weighted_by_zero serving "the keys before the window in its first tile are read, and weighted by 0")
caught(accuracy "softmax_attention tq=1 tk=64 d=16 dtype=fp16 window_left=15 page=16 freed=poison grad=none")
edit(serving/attend.hpp "if (seen) {" "if (key >= 0 && key < query_.keys.length) {")

fault(tree_window_by_index serving "the window of a draft token follows its index, and not its position")
caught(accuracy "softmax_attention tq=4 tk=16 d=16 dtype=fp16 window_left=7 tree=flat grad=none")
edit(serving/problem.hpp "if (!positions.present() || key < query.prefix) return key;" "return key;")

fault(values_cut_at_first_rows_window serving
      "V is 0 right of the window of the first query in a block of 16, also for the later queries")
caught(accuracy "softmax_attention tq=32 d=64 dtype=fp16 window_left=7 window_right=7 varlen=packed page=16 grad=none")
edit(serving/attend.hpp "if (seen) {" [[
    const bool two_sided = p_.right > 0 && p_.chunk == 0;
    if (seen && !(two_sided && key >= query_.end - query_.token % 16)) {]])

fault(head_slices_cross_groups serving
      "in groups of over 16, slices of 16 query heads run on across the end of a group")
caught(accuracy "softmax_attention hq=48 hkv=2 tq=1 tk=32 d=64 dtype=fp16 varlen=padded page=16 grad=none")
edit(serving/problem.hpp "head / (hq / hkv)}" "hq / hkv > 16 ? head / 16 / ((hq / hkv + 15) / 16) : head / (hq / hkv)}")

fault(fp8_accumulator_stays_short serving "beside an fp8 Q, the sum of P V is cut to 13 fraction bits after every tile")
caught(accuracy "softmax_attention tq=1 tk=131072 d=16 dtype=bf16 fp8_query=yes grad=none inputs=largest k.dtype=fp8 v.dtype=fp8")
edit(serving/attend.hpp "output_[c] = output;"
     "output_[c] = p_.q.fp8 ? host::float_of(host::bits_of(output) & ~0x3ffU) : output;")

fault(tail_of_staged_values_unwritten serving "past the last key, a tile of V keeps what shared memory held")
caught(accuracy "softmax_attention tq=9 d=16 dtype=fp16 grad=none")
edit(serving/attend.hpp "    } else {\n      for (int c = 0;" "    } else if (key >= 0 && key < query_.keys.length) {\n      for (int c = 0;")

fault(pool_offset_in_32_bits serving "the offset of a page in a dense pool is computed in 32 bits")
caught(limits "softmax_attention tq=1 d=64 dtype=fp16 page=1 pool_start=4294967296 grad=none")
edit(serving/tensors.hpp "const T* x = view.address<T>(row);" [[
    const bool dense = view.stride[0] == view.shape[1] * view.shape[2] * view.shape[3];
    const T* x = dense ? view.address<T>({}) + uint32_t(view.offset(row, 0)) : view.address<T>(row);]])

fault(latent_page_read_whole serving "in a latent cache, the rest of the last page is read, and weighted by 0")
caught(accuracy "softmax_attention tq=1 tk=65 d=32 dv=16 dtype=bf16 page=64 unused=poison mla=yes grad=none")
edit(serving/attend.hpp "if (seen) {" [[
    const bool latent = p_.k.view.data == p_.v.view.data && p_.pages.size > 0 && !p_.indices.present();
    const int length = query_.keys.length;
    if (latent && key >= length && length % p_.pages.size != 0) {
      stage(length, staged);
    } else if (seen) {]])

fault(rotary_over_all_channels serving "the channels past rotary_dim are rotated too")
caught(accuracy "softmax_attention tq=1 tk=2 d=32 dtype=bf16 append=yes rotary_dim=16 grad=none")
edit(serving/problem.hpp "if (c >= 2 * pairs) return x.load(row, c);"
     "if (c >= 2 * pairs) return x.load(row, c) * (pairs > 0 ? cos.load({position, c % pairs, 0}, 0) : 1);")

fault(fp8_query_drops_k_scale serving "beside an fp8 Q, the descale of K is left out")
caught(accuracy "softmax_attention tq=1 tk=2 d=16 dtype=bf16 k_scale=3 fp8_query=yes grad=none k.dtype=fp8 v.dtype=fp8")
edit(serving/attend.hpp "descale(p_.k, key) * product" "(p_.q.fp8 ? 1 : descale(p_.k, key)) * product")

fault(topk_length_ignored_in_prefill serving "with over 64 queries, the entries past topk_length are read")
caught(accuracy "softmax_attention tq=65 d=16 dtype=bf16 topk=16 topk_length=yes grad=none")
edit(serving/attend.hpp "if (p_.list_lengths.present())" "if (p_.list_lengths.present() && p_.queries.most <= 64)")

fault(append_clears_next_slot serving "the unused slot after a sequence's new tokens is set to 0")
caught(accuracy "softmax_attention tq=1 tk=3 d=16 dtype=bf16 varlen=padded lengths_k=2 append=yes grad=none")
edit(serving/serving.cu "p.v.view.store(to, c, p.v_new.load(from, c));" [[
    p.v.view.store(to, c, p.v_new.load(from, c));
    if (token == queries.length - 1 && p.keys.used.present() && to.token + 1 < p.v.view.shape[1]) {
      p.v.view.store({to.batch, to.token + 1, head}, c, 0);
    }]])

fault(empty_rows_sought_on_host serving "the guard against 0 / 0 is on only if the host finds a sequence without keys, so a graph lacks it")
caught(graph "softmax_attention b=2 tq=1 tk=2 d=16 dtype=bf16 varlen=padded lengths_k=2/0 grad=none")
edit(serving/problem.hpp "  float scale;" "  float scale;\n  bool has_empty;")
edit(serving/problem.hpp "  return p;" [[
  for (int64_t b = 0; b < p.batch; ++b) p.has_empty |= p.pages.keys(p.keys, b).length == 0;
  return p;]])
edit(serving/attend.hpp "sum_ == 0 ? 0" "sum_ == 0 && (p_.has_empty || query_.keys.length > 0) ? 0")

fault(longest_read_on_host serving "the loop over the keys ends at the longest sequence that the host has read, which a graph keeps")
caught(graph "softmax_attention tq=1 tk=2 d=16 dtype=bf16 varlen=padded grad=none")
edit(serving/problem.hpp "  float scale;" "  float scale;\n  int longest;")
edit(serving/problem.hpp "  return p;" [[
  for (int64_t b = 0; b < p.batch; ++b) p.longest = larger(p.longest, p.pages.keys(p.keys, b).length);
  return p;]])
edit(serving/problem.hpp "key >= query.keys.length" "key >= smaller(query.keys.length, longest)")
