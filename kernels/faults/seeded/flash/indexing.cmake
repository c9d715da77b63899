# Faults in which element is addressed.

fault(kv_head_by_remainder fp16 "query head h reads KV head h % hkv")
caught(limits "softmax_attention hq=4 hkv=2 tq=1 d=16 dtype=fp16")
edit(softmax/flash/forward.hpp "head / problem.group" "head % problem.hkv")

fault(statistics_strided_by_kv_heads fp16 "a sequence's row statistics start hkv heads after the last one's")
caught(limits "softmax_attention b=2 hq=2 hkv=1 tq=1 d=16 dtype=fp16")
edit(softmax/statistics.hpp "query.batch * p.hq" "query.batch * p.hkv")

fault(few_rows_in_wrong_order fp16 "a tensor of at most 8 rows is written back in reverse")
caught(accuracy "softmax_attention tq=1 tk=2 d=16 dtype=fp16")
edit(softmax/flash/transfer.hpp "first.token + row,"
     "first.token + (to.shape[1] <= 8 ? rows - 1 - row : row),")

fault(batch_offset_in_32_bits fp16 "the offset of a sequence is an int32")
caught(limits "softmax_attention b=2 tq=1 d=16 dtype=fp16 lse.stride_b=2147483755")
edit(device/view.hpp "row.batch * stride[0]" "static_cast<int32_t>(row.batch * stride[0])")

fault(token_offset_in_32_bits fp16 "the offset of a token is an int32")
caught(limits "softmax_attention tq=7 tk=1 d=16 dtype=fp16 lse.stride_t=357913948")
edit(device/view.hpp "row.token * stride[1]" "static_cast<int32_t>(row.token * stride[1])")

fault(query_index_in_16_bits fp16 "the first query of a block is an int16")
caught(limits "softmax_attention tq=43206 tk=1 d=16 dtype=fp16 seed=4665")
edit(softmax/flash/forward.hpp "{batch, block_query, head}"
     "{batch, static_cast<int16_t>(block_query), head}")

fault(key_index_in_16_bits fp16 "the index of a value tile wraps at 65536")
caught(limits "softmax_attention tq=1 tk=65600 d=16 dtype=fp16 seed=9613")
edit(softmax/flash/forward.hpp "    v.load(" [[
    v.source = decltype(v)(p.v, {batch, static_cast<uint16_t>(key), kv_head}, wide).source;
    v.load(]])

fault(heads_in_grid_y fp16 "heads lie along the grid's y, which ends at 65535")
caught(limits "softmax_attention hq=65537 hkv=1 tq=3 tk=2 d=16 dtype=fp16 seed=1902")
edit(softmax/flash/forward.hpp "{.grid = {blocks}," "{.grid = {blocks / problem.hq, problem.hq},")
edit(softmax/flash/forward.hpp "block / query_tiles / problem.hq" "block / query_tiles")
edit(softmax/flash/forward.hpp "block / query_tiles % problem.hq" "block_index().y")

fault(batch_in_grid_z fp16 "sequences lie along the grid's z, which ends at 65535")
caught(limits "softmax_attention b=66036 tq=1 tk=2 d=16 dtype=fp16 seed=9163")
edit(softmax/flash/forward.hpp "{.grid = {blocks},"
     "{.grid = {blocks / problem.batch, 1, problem.batch},")
edit(softmax/flash/forward.hpp "block / query_tiles / problem.hq" "block_index().z")

fault(stale_cached_strides fp16 "a plan that is cached by shape keeps the strides of an earlier call")
caught(layout "softmax_attention hq=2 tq=1 tk=2 d=16 dtype=fp16 v.layout=bhtd")
edit(device/view.hpp "#include <cstdint>" "#include <algorithm>\n#include <map>\n#include <string>")
edit(device/view.hpp "  return view;" [[
  static std::map<std::string, View> plans;
  View& plan = plans[name];
  if (std::ranges::equal(plan.shape, view.shape)) std::ranges::copy(plan.stride, view.stride);
  return plan = view;]])

fault(values_strided_like_keys fp16 "V is addressed with the strides of K when their shapes agree")
caught(memory "softmax_attention hq=2 tq=1 d=16 dtype=fp16 k.stride_h=80")
edit(softmax/problem.hpp [[const View v = find_view(call, "v");]] [[
  View v = find_view(call, "v");
  if (v.columns() == k.columns()) std::memcpy(v.stride, k.stride, sizeof(k.stride));]])

fault(output_channel_stride_ignored fp16 "the channels of an output are taken to be contiguous")
caught(layout "softmax_attention tq=2 tk=1 d=16 dtype=fp16 o.layout=bhdt")
edit(device/runs.hpp "to.address<T>(row, column)" "to.address<T>(row) + column")
edit(device/runs.hpp "i * to.stride[3]" "i")

fault(broadcast_stride_lost fp16 "a stride of 0 is raised to 1")
caught(layout "softmax_attention tq=1 d=16 dtype=fp16 v.stride_d=0")
edit(device/view.hpp "? tensor->strides[axis] :" "? larger<int64_t>(1, tensor->strides[axis]) :")

fault(second_slice_misplaced wide "both blocks of a head wider than 128 add to the first half of dQ")
caught(limits "softmax_attention tq=1 tk=2 d=129 dv=16 dtype=fp16")
edit(softmax/flash/backward.hpp "share.dq_copy, query, column)" "share.dq_copy, query, column - share.column)")
