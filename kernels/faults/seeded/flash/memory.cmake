# Faults in initialisation, and in whose memory is touched.

fault(dq_sums_not_cleared fp16 "the workspace is taken to hold zeros")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash.cu "clear_dq(queue, p.dq_sums);" "")

fault(shared_padding_not_cleared fp16 "the rows that pad a tile keep what shared memory held")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash/transfer.hpp "(rows + kPiece - 1) / kPiece * kPiece" "rows")

fault(unseen_keys_not_written fp16 "dK and dV are not written for a key tile that no query sees")
caught(determinism "softmax_attention tq=1 tk=65 d=16 dtype=fp16 causal=top_left")
edit(softmax/flash/backward.hpp "  const Row warp_key" "  if (query_begin == mask.tq) return;\n  const Row warp_key")

fault(workspace_overrun fp16 "the kernel asks for 256 bytes less workspace than it uses")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash.cu "return arena.used;" "return larger<size_t>(arena.used, 256) - 256;")

fault(input_overwritten fp16 "the last kernel of the backward pass uses dO as scratch space")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash/dq.hpp "      store_run(dq," [[
      store_run(p.d_o, row, c + half * kRun, sum[half]);
      store_run(dq,]])

fault(alignment_unchecked fp16 "an input at any offset is read with 16-byte copies")
caught(layout "softmax_attention tq=1 d=16 dtype=fp16 v.offset=2")
edit(device/rowwise.hpp "reinterpret_cast<uintptr_t>(view.data) % 16 == 0" "true")

fault(unwanted_gradient_written fp16 "dQ is written through a null pointer when it is not wanted")
caught(mixed_dtype "softmax_attention tq=1 d=16 dtype=fp16 grad=k")
edit(softmax/flash.cu "finish_dq_kernel, problem.dq.rows(), p);" "finish_dq_kernel, problem.q.rows(), p);")
edit(softmax/flash/dq.hpp "const View& dq = p.problem.dq;" [[
  View dq = p.problem.dq;
  std::memcpy(dq.shape, p.problem.q.shape, sizeof(dq.shape));]])
