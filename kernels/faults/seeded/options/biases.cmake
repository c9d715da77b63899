# Faults in explicit masks and biases.

fault(mask_of_first_head inference "every head reads the mask of head 0")
caught(memory "softmax_attention hq=2 hkv=1 tq=1 tk=3 d=16 dtype=bf16 mask=full grad=none seed=6905")
edit(softmax/pairs.hpp "<uint8_t>(row, column)" "<uint8_t>({row.batch, row.token, 0}, column)")

fault(mask_offset_in_32_bits inference "the offset into a mask is an int32")
caught(limits "softmax_attention hq=4 hkv=1 tq=1 d=1 dtype=bf16 mask=full grad=none mask.stride_h=715828826")
edit(softmax/pairs.hpp "*options.mask.address<uint8_t>(row, column)"
     "static_cast<uint8_t*>(options.mask.data)[static_cast<int32_t>(options.mask.offset(row, column))]")

fault(batch_not_broadcast inference "a mask or a bias that the sequences share is stepped through by sequence")
caught(memory "softmax_attention b=5 hq=6 tq=33 tk=1 d=64 dtype=bf16 window_right=7 bias=per_head grad=none seed=4029")
edit(device/pairwise.hpp "int axis = 0;" "int axis = 1;")

fault(bias_read_as_compute_type inference "a bias is taken to have the dtype of Q")
caught(mixed_dtype "softmax_attention tq=1 tk=4 d=32 dv=16 dtype=bf16 bias=per_batch grad=none bias.dtype=fp16 seed=3310")
edit(softmax/pairs.hpp "options.bias.load(row, column)"
     "to_float(*options.bias.address<Bfloat16>(row, column))")

fault(hidden_first_tile_unguarded inference "only a window is expected to hide a whole first tile, so a mask gives inf - inf")
caught(memory "softmax_attention tq=1 d=16 dtype=bf16 mask=full grad=none seed=6905")
edit(softmax/statistics.hpp "  float sum = 0;" "  bool guarded = true;\n  float sum = 0;")
edit(softmax/statistics.hpp "max == -kInfinity ? 0" "guarded && max == -kInfinity ? 0")
edit(softmax/flash/forward.hpp "softmax[1] = softmax[0];" [[
    softmax[0].guarded = smaller(p.options.left, p.options.right) < kUnbounded;
    softmax[1] = softmax[0];]])

fault(dbias_not_summed training "the sequences and heads that share a bias overwrite each other's dbias")
caught(accuracy "softmax_attention hq=2 hkv=1 tq=1 tk=2 d=16 dtype=fp16 bias=per_batch")
edit(softmax/flash/dbias.hpp "sum.x[n][i] +=" "sum.x[n][i] =")
