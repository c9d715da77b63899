# One recurrent kernel in bf16. The table goes unused, so the other operators are only parsed.
macro(recurrent_variant op keys type)
  variant(recurrent_${op} recurrent_${op} recurrent recurrent/recurrent.cu)
  edit(recurrent/recurrent.cu
       "for (const attncheck_kernel& kernel : linear::recurrent::kKernels) all.push_back(&kernel);"
       "using namespace linear::recurrent;
        static constexpr auto one = list<${type}>(\"recurrent_${op}\", {${ARGN}});
        all.push_back(&one);")
  edit(recurrent/recurrent.cu ".domain = listing.domain,"
       ".domain = \"dtype=bf16 ${keys}<=576\",")
endmacro()

recurrent_variant(linear_attention d LinearAttention kLinearAttention)
recurrent_variant(retention d Retention)
recurrent_variant(gla d Gated)
recurrent_variant(delta_rule d Delta kDelta)
recurrent_variant(gated_delta_rule d Delta kGatedDelta)
recurrent_variant(rwkv6 d Rwkv6 kRwkv6)
recurrent_variant(rwkv7 d Rwkv7)
recurrent_variant(selective_scan n SelectiveScan kSelectiveScan)

set(category states)

fault(initial_state_ignored recurrent_gla "the state starts at 0 even where one is given")
caught(accuracy "gla t=1 d=16 dtype=bf16 initial_state=given")
edit(recurrent/scan.hpp "column.load(s, s.initial_state, state);" "column.load(s, {}, state);")

fault(initial_state_of_stored_batch recurrent_gla
      "packed sequences all start from the first one's initial state")
caught(invariance "gla b=2 h=2 t=97 d=32 dtype=bf16 initial_state=given varlen=padded seed=636")
edit(recurrent/scan.hpp "column.load(s, s.initial_state, state);" [[Column stored = column;
  stored.sequence = s.sequences[column.sequence].batch;
  stored.load(s, s.initial_state, state);]])

fault(state_not_reset recurrent_gla "a packed sequence goes on from the state of the one before it")
caught(invariance "gla b=2 t=1 d=32 dtype=bf16 varlen=padded")
edit(recurrent/scan.hpp "column.load(s, s.initial_state, state);" [[column.load(s, s.initial_state, state);
  for (int64_t t = -s.sequences[column.sequence].first; t < 0; ++t) {
    advance(s, column.token(s, t), column.index, state, state);
  }]])

fault(final_state_gradient_dropped recurrent_gla "the backward pass ignores dfinal_state")
caught(determinism
       "gla b=2 h=2 t=72 d=80 dv=32 dtype=bf16 final_state=yes transposed_state=yes inputs=one_hot seed=5067")
edit(recurrent/adjoint.hpp "column.load(s, s.final_state.gradient," "column.load(s, {},")

fault(state_in_16_bits recurrent_gla "the state is rounded to bf16 after each token")
caught(accuracy "gla t=1 d=16 dtype=bf16")
edit(recurrent/scan.hpp "after[i * s.pitch] = state;" [[
    for (float& x : state.x) x = to_float(round_to<Bfloat16>(x));
    after[i * s.pitch] = state;]])

set(category recurrence)

fault(decay_after_update recurrent_gla "a token's own k v is decayed too")
caught(accuracy "gla t=1 d=16 dtype=bf16")
edit(recurrent/scan.hpp "add_product(state, at.x, v);" "add_product(state, product(at.x, at.decay), v);")

fault(rwkv6_reads_new_state recurrent_rwkv6 "RWKV-6 reads the state after the step")
caught(accuracy "rwkv6 t=1 d=16 dtype=bf16")
edit(recurrent/rwkv.hpp "{.reads_old = true}" "{}")

fault(rwkv7_recalls_decayed_state recurrent_rwkv7 "RWKV-7's a reads the decayed state")
caught(accuracy "rwkv7 t=2 d=16 dtype=bf16")
edit(recurrent/rwkv.hpp "scan.a[t.n].load(a, t.row);"
     "scan.a[t.n].set([&](int i) { return a.load(t.row, i) * scan.decay[t.n][i]; });")

fault(retention_head_of_batch recurrent_retention
      "retention's decay counts heads across the batch")
caught(memory "retention b=2 t=2 d=16 dtype=bf16")
edit(recurrent/gated.hpp "-5 - t.row.head" "-5 - (t.row.batch * scan.heads + t.row.head)")

set(category indexing)

fault(recurrent_offsets_in_32_bits recurrent_gated_delta_rule
      "a recurrent kernel's element offsets wrap at 2^31")
caught(limits "gated_delta_rule b=2 t=1 d=16 dtype=bf16 dk.stride_b=4294968648")
edit(device/view.hpp "int64_t offset(Row row, int column)" "int32_t offset(Row row, int column)")

fault(length_past_a_maximum recurrent_gla "the scan stops at token 16384")
caught(limits "gla t=65836 d=16 dtype=bf16 seed=3075")
edit(recurrent/scan.hpp ".length = span.length," ".length = smaller<int64_t>(span.length, 16384),")

fault(value_width_of_keys recurrent_linear_attention "the state is taken to be square")
caught(limits "linear_attention t=1 d=16 dv=32 dtype=bf16")
edit(recurrent/gated.hpp "{.values = op.v.columns() + (op.normalize ? 1 : 0)});"
     "{.values = op.v.columns() + (op.normalize ? 1 : 0)});
      if (!op.normalize) op.scan.values = smaller(op.scan.values, op.scan.keys);")

fault(wide_keys_assert recurrent_delta_rule
      "a head dim above 256 is accepted, and fails an assertion in the backward pass")
caught(limits "delta_rule t=1 d=257 dv=16 dtype=bf16")
edit(recurrent/tokenwise.hpp "launch_step(queue, op, Step::kSeed);" [[
  if (op.scan.keys > 256) queue.error = "assertion failed: K <= 256";
  launch_step(queue, op, Step::kSeed);]])

fault(gated_scan_not_dispatched recurrent_selective_scan
      "with z, no kernel is launched, and nothing says so")
caught(accuracy "selective_scan t=1 d=16 dtype=bf16 z=yes")
edit(recurrent/recurrent.cu "run_forward(queue, op);"
     [[if (attncheck_find_tensor(call, "z") == nullptr) run_forward(queue, op);]])

set(category dtypes)

fault(keys_read_as_values_dtype recurrent_gla "fp32 keys beside 16-bit values are read as 16-bit")
caught(mixed_dtype "gla t=3 d=16 dtype=bf16 k.dtype=fp32")
edit(recurrent/gated.hpp "shape.heads = o.shape[2];"
     "shape.heads = o.shape[2]; if (k.element == Element::kFloat) k.element = v.element;")

set(category gradients)

fault(recurrent_dq_off recurrent_gated_delta_rule "the gated delta rule's dq is 1% too large")
caught(accuracy "gated_delta_rule t=1 d=16 dtype=bf16")
edit(recurrent/gated.hpp "scan.dq[t.n].scale(scale);" "scan.dq[t.n].scale(1.01F * scale);")

fault(recurrent_dk_off recurrent_gated_delta_rule "the gated delta rule's dk is 1% too large")
caught(accuracy "gated_delta_rule t=1 d=16 dtype=bf16")
edit(recurrent/delta.hpp "collect_gate(t);" "collect_gate(t); dk.scale(1.01F);")

fault(recurrent_dv_off recurrent_gated_delta_rule "the gated delta rule's dv is 1% too large")
caught(accuracy "gated_delta_rule t=1 d=16 dtype=bf16")
edit(recurrent/delta.hpp "dv.scale(written);" "dv.scale(1.01F * written);")

fault(recurrent_dg_off recurrent_gated_delta_rule "the gated delta rule's dg is 1% too large")
caught(determinism "gated_delta_rule t=2 d=16 dtype=bf16")
edit(recurrent/delta.hpp "dg.store(g.gradient, t.row);"
     "dg.scale(1.01F); dg.store(g.gradient, t.row); dg.scale(1 / 1.01F);")

fault(recurrent_dbeta_off recurrent_gated_delta_rule "the gated delta rule's dbeta is 1% too large")
caught(accuracy "gated_delta_rule t=1 d=16 dtype=bf16")
edit(recurrent/delta.hpp "store(t.row, 0, dbeta);" "store(t.row, 0, 1.01F * dbeta);")

fault(recurrent_dinitial_state_off recurrent_gated_delta_rule
      "the gated delta rule's dinitial_state is 1% too large")
caught(mixed_dtype "gated_delta_rule t=1 d=16 dtype=bf16 initial_state=given")
edit(recurrent/adjoint.hpp "column.store(s, s.initial_state.gradient," [[
    for (int i = 0; i < s.k.strips; ++i) {
      for (float& x : gradient[i * s.pitch + thread_index()].x) x *= 1.01F;
    }
    column.store(s, s.initial_state.gradient,]])

fault(l2norm_taken_as_constant recurrent_gated_delta_rule
      "l2norm's derivative treats the length as a constant")
caught(accuracy "gated_delta_rule t=1 d=16 dtype=bf16 l2norm=yes")
edit(recurrent/elementwise.hpp "(dy - y * along) * factor" "dy * factor")

fault(softplus_slope_without_bias recurrent_gated_delta_rule
      "softplus's derivative is taken at the gate without dt_bias")
caught(determinism "gated_delta_rule t=2 d=16 dtype=bf16 gate_in_kernel=yes")
edit(recurrent/delta.hpp "sigmoid(biased(t, i))" "sigmoid(gate(t, i))")

fault(dk_without_denominator recurrent_linear_attention
      "normalised linear attention's dK lacks the denominator's term")
caught(accuracy "linear_attention t=1 d=16 dtype=bf16 normalize=yes")
edit(recurrent/scan.hpp "Vectors drate;" "bool normalize; Vectors drate;")
edit(recurrent/gated.hpp "(op.normalize ? 1 : 0)});"
     "(op.normalize ? 1 : 0)}); op.scan.normalize = op.normalize;")
edit(recurrent/adjoint.hpp "{.v = s.v[token][column],"
     "{.v = s.normalize && column == s.values - 1 ? 0 : s.v[token][column],")

fault(step_undone_by_inverse_decay recurrent_rwkv6
      "the gate's gradient finds the earlier state with exp(-w), which overflows")
caught(determinism "rwkv6 t=1 d=16 dtype=bf16 gates=mixed seed=1467")
edit(recurrent/adjoint.hpp "add_product(dg, product(decay, gradient[j]), before[j]);" [[
    Strip undone = tiles.after[i * s.pitch + j];
    add_product(undone, s.k[token].strips[i], spread(-column.v));
    for (int c = 0; c < kStrip; ++c) undone.x[c] *= 1 / decay.x[c];
    add_product(dg, product(decay, gradient[j]), undone);]])
