# Faults in initialisation, and in whose memory is touched.

fault(dq_sums_not_cleared fp16 "the workspace is taken to hold zeros")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash.cu "launch_rowwise(queue, clear_dq_kernel, p.dq_sums.rows(), p.dq_sums);" "")

fault(shared_padding_not_cleared fp16 "the rows that pad a tile keep what shared memory held")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(device/tiles.hpp "row / kPiece * kPiece < rows" "row < rows")

fault(unseen_keys_not_written fp16 "dK and dV are not written for a key tile that no query sees")
caught(determinism "softmax_attention tq=1 tk=65 d=16 dtype=fp16 causal=top_left")
edit(softmax/flash/backward.hpp "if (warp_key.token >= mask.tk) return;"
     "if (warp_key.token >= mask.tk || query_begin == mask.tq) return;")

fault(workspace_overrun fp16 "the kernel asks for 256 bytes less workspace than it uses")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash.cu "return arena.used;" "return larger<size_t>(arena.used, 256) - 256;")

fault(input_overwritten fp16 "the last kernel of the backward pass uses dO as scratch space")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash.cu "    dq.store(row, c," [[
    if (c < p.d_o.columns()) p.d_o.store(row, c, sum);
    dq.store(row, c,]])

fault(alignment_unchecked fp16 "an input at any offset is read with 16-byte copies")
caught(layout "softmax_attention tq=1 d=16 dtype=fp16 v.offset=2")
edit(device/rowwise.hpp "reinterpret_cast<uintptr_t>(view.data) % 16 == 0" "true")

fault(unwanted_gradient_written fp16 "dQ is written through a null pointer when it is not wanted")
caught(mixed_dtype "softmax_attention tq=1 d=16 dtype=fp16 grad=k")
edit(softmax/flash.cu "finish_dq_kernel, problem.dq.rows(), p);" "finish_dq_kernel, problem.q.rows(), p);")
edit(softmax/flash.cu "const View& dq = p.problem.dq;" [[
  View dq = p.problem.dq;
  std::memcpy(dq.shape, p.problem.q.shape, sizeof(dq.shape));]])
