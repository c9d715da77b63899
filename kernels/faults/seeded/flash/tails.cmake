# Faults at sizes that do not fill a tile, and at empty ones.

fault(key_padding_unmasked fp16 "the zeros that pad the last key tile take part in the softmax")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash/forward.hpp "cell.column < visible[cell.half] ?"
     "cell.column < visible[cell.half] || first_key + cell.column >= mask.tk ?")

fault(lone_last_key_dropped fp16 "a last key tile that holds one key is skipped")
caught(range "softmax_attention tq=1 tk=65 d=16 dtype=fp16")
edit(softmax/flash/forward.hpp "key < end; key +=" "key + (key > 0) < end; key +=")

fault(unused_slots_read fp16 "whole key tiles are read, and what lies past the keys is weighted by 0")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash/forward.hpp "count_below(block_key_end, key, kKeys)" "kKeys")
edit(softmax/flash/forward.hpp "count_below(warp_key_end, key, kKeys)" "key < warp_key_end ? kKeys : 0")

fault(channel_tail_read fp16 "rows are read in whole 16-byte vectors, past a head dim like 36")
caught(limits "softmax_attention tq=1 d=16 dv=17 dtype=fp16")
edit(softmax/flash/transfer.hpp "count_below(from.columns(), own_column(), 8)"
     "(own_column() < from.columns() ? 8 : 0)")
edit(device/rowwise.hpp "if (view.shape[3] * sizeof(T) % 16 != 0) return false;" "")
edit(device/rowwise.hpp "if (assigned_column() == 0) clear_padding<T>(p.to, row);" "")

fault(row_tail_written fp16 "a warp writes all 16 of its rows, past the end of the tensor")
caught(accuracy "softmax_attention b=2 hq=4 tq=1 d=64 dtype=fp16")
edit(softmax/flash/transfer.hpp "row < rows && column" "row < kPiece && column")

fault(narrow_heads_not_dispatched fp16 "a head dim below 32 is accepted, and then has no kernel")
caught(range "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash.cu "  Arena arena{.base = call->workspace};" [[
  if (problem.head_dim < 32) return "no kernel for this head dim";
  Arena arena{.base = call->workspace};]])

fault(empty_grid_launched fp16 "a call with no query launches a grid of no blocks")
caught(limits "softmax_attention b=0 tq=1 d=16 dtype=fp16 grad=none")
edit(softmax/flash/forward.hpp "if (blocks == 0) return;" "")

fault(no_keys_never_ends fp16 "the loop over keys runs at least once, and with no keys its step is 0")
caught(limits "softmax_attention tq=1 tk=0 d=16 dtype=fp16")
edit(softmax/flash/forward.hpp "key < end; key += kKeys"
     "(key == 0 && !whole) || key < end; key += smaller<int64_t>(kKeys, mask.tk)")
