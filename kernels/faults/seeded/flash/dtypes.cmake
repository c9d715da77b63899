# Faults in which dtype a tensor is taken to have.

fault(operand_not_cast bf16 "an operand of another dtype is read as the compute type")
caught(mixed_dtype "softmax_attention tq=1 d=16 dtype=bf16 do.dtype=fp16")
edit(device/rowwise.hpp "view.element != kElementOf<T> || " "")

fault(fp16_read_as_bf16 bf16 "the cast of operands tells dtypes by their size alone")
caught(mixed_dtype "softmax_attention tq=1 d=16 dtype=bf16 do.dtype=fp16")
edit(device/view.hpp "to_float(*address<Half>(row, column))" "to_float(*address<Bfloat16>(row, column))")

fault(dq_always_in_compute_type fp16 "dQ is written as fp16 though Q is fp32")
caught(mixed_dtype "softmax_attention tq=1 d=16 dtype=fp16 q.dtype=fp32")
edit(softmax/flash/dq.hpp "store_run(dq," "store_run_as<Half>(dq,")

fault(bf16_stored_through_fp16 bf16 "bf16 outputs pass through fp16, and lose their range")
caught(range "softmax_attention tq=1 d=16 dtype=bf16 inputs=largest")
edit(device/runs.hpp "round_to<T>(run.x[i]);"
     "round_to<T>(std::is_same_v<T, Bfloat16> ? to_float(round_to<Half>(run.x[i])) : run.x[i]);")

fault(fp16_backward_not_built fp16 "fp16 is accepted, and then has no backward kernel")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash.cu "  pack<T>(queue, problem.d_o, p.d_o);" [[
  if (std::is_same_v<T, Half>) queue.error = "no kernel image is available";
  pack<T>(queue, problem.d_o, p.d_o);]])
