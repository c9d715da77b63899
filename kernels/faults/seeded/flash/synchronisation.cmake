# Faults in which thread waits for which, and in the order of sums.

fault(forward_barrier_missing fp16 "warps read a key tile without waiting for each other's copies")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash/forward.hpp "block_barrier();" "")

fault(ds_barrier_missing fp16 "warps multiply dS by K before all have written it")
caught(accuracy "softmax_attention tq=1 d=64 dv=16 dtype=fp16")
edit(softmax/flash/backward.hpp "block_barrier();  // dS is whole." "")

fault(key_tile_barrier_missing ordered "a block loads its next key tile while a warp still reads the last")
caught(accuracy "softmax_attention tq=1 tk=257 d=16 dtype=bf16 grad=v")
edit(softmax/flash/backward.hpp "block_barrier();  // No warp still reads this key tile." "")

fault(copy_wait_missing fp16 "the backward pass does not wait for cp.async")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash/backward.hpp "cp_async_wait<0>();" "")

fault(prefetch_before_barrier fp16 "a buffer is refilled while other warps still read it")
caught(range "softmax_attention tq=1 tk=129 d=16 dtype=fp16")
edit(softmax/flash/forward.hpp "if (key + kKeys < block_key_end) prefetch(key + kKeys, stage ^ 1);" "")
edit(softmax/flash/forward.hpp "cp_async_wait<0>();" [[
    cp_async_wait<0>();
    if (key + kKeys < block_key_end) prefetch(key + kKeys, stage ^ 1);]])

fault(barrier_in_divergent_branch wide "a warp that has no query skips the barrier")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(softmax/flash/forward.hpp "block_barrier();" "if (warp_queries > 0) block_barrier();")

fault(reduction_without_body fp16 "the sum across lanes returns each lane's own part")
caught(accuracy "softmax_attention tq=1 d=16 dtype=fp16")
edit(device/arithmetic.hpp "x += shuffle_xor(x, mask);" "{}")

fault(dq_added_in_any_order ordered "a kernel that promises determinism adds dQ with atomics")
caught(determinism "softmax_attention tq=29 tk=172 d=64 dtype=bf16 scale=-0.2 seed=6957")
edit(softmax/flash/params.hpp "fixed ? splits : 1" "1")

fault(tile_size_follows_batch fp16 "a kernel that promises batch invariance picks its tiles by batch size")
caught(invariance "softmax_attention b=2 tq=1 tk=34 d=37 dv=16 dtype=fp16 seed=9084")
edit(softmax/flash/forward.hpp "constexpr int kKeys = Tiles::kKeys;"
     "const int kKeys = p.problem.batch > 1 ? 32 : 64;")
