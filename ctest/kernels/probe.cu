// The probe kernel, which calls every primitive.
#include "ctest/kernels/probe.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/device/primitives.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {

struct ProbeShared {
  alignas(16) uint32_t rows[Probe::kThreads][4];
  float stored[Probe::kThreads];
};

template <class T>
ATTNCHECK_DEVICE void probe_mma(const float (&x)[16], float (&result)[4]) {
  Fragment a;
  for (int m = 0; m < 4; ++m) a.pair[m] = round_to_pair<T>(x[2 * m], x[2 * m + 1]);
  float c[4] = {x[12], x[13], x[14], x[15]};
  mma<T>(c, a, round_to_pair<T>(x[8], x[9]), round_to_pair<T>(x[10], x[11]));
  for (int i = 0; i < 4; ++i) result[i] = c[i];
}

ATTNCHECK_DEVICE void probe_numbers(const Probe::Input& in, Probe::Output& out) {
  out.widened[0] = to_float(Half{static_cast<uint16_t>(in.words[0])});
  out.widened[1] = to_float(Bfloat16{static_cast<uint16_t>(in.words[1])});
  out.rounded[0] = round_to<Half>(in.any[0]).bits;
  out.rounded[1] = round_to<Bfloat16>(in.any[1]).bits;
  out.rounded[2] = round_to_pair<Half>(in.any[0], in.any[1]);
  out.rounded[3] = round_to_pair<Bfloat16>(in.any[0], in.any[1]);
  out.arithmetic[0] = rounded_product(in.reals[0], in.reals[1]) + in.reals[2];
  out.arithmetic[1] = multiply_add(in.reals[0], in.reals[1], in.reals[2]);
  out.power = power_of_two(multiply_add(in.reals[3], 90, -70));
  out.flushed_power = flushed_power_of_two(multiply_add(in.reals[3], 90, -70));
  out.maximum = maximum(in.any[0], in.integers[0] < 0 ? __builtin_nanf("") : in.any[1]);
  out.log = natural_log(multiply_add(in.reals[4], 500, 501));
}

ATTNCHECK_DEVICE void probe_shared(const Probe::Input& in, Probe::Output& out, int index) {
  auto& shared = shared_memory<ProbeShared>();
  const int thread = thread_index();
  cp_async(shared.rows[thread], in.words, index % 17);
  cp_async_commit();
  cp_async_commit();
  store_pair(&shared.stored[thread], 0x3f800000 + index);
  warp_barrier();
  out.neighbour_in_warp = anchored(&shared.stored[thread / 2 * 2])[1 - thread % 2];
  cp_async_wait<1>();
  block_barrier();

  const int other = (thread * 5 + 37) % Probe::kThreads;
  out.neighbour = shared.stored[other];
  const Fragment straight = ldmatrix(shared.rows[other]);
  const Fragment transposed = ldmatrix_trans(shared.rows[other]);
  for (int i = 0; i < 4; ++i) {
    out.copied[i] = shared.rows[other][i];
    out.matrices[i] = straight.pair[i];
    out.matrices[4 + i] = transposed.pair[i];
  }
}

ATTNCHECK_KERNEL void probe_kernel(Probe* probe) {
  const Grid block = block_index();
  const int indices[7] = {thread_index(),
                          lane_index(),
                          warp_index(),
                          uniform_warp_index(),
                          static_cast<int>(block.x),
                          static_cast<int>(block.y),
                          static_cast<int>(block.z)};
  const auto index =
      static_cast<int>(((block.x * 3 + block.y) * 4 + block.z) * Probe::kThreads + thread_index());
  const Probe::Input& in = probe->in[index];
  Probe::Output& out = probe->out[index];

  for (int i = 0; i < 7; ++i) out.indices[i] = indices[i];
  for (int i = 0; i < 5; ++i) out.shuffled[i] = shuffle_xor(in.reals[0], 1 << i);
  probe_numbers(in, out);
  probe_shared(in, out, index);
  probe_mma<Half>(in.integers, out.exact_mma[0]);
  probe_mma<Bfloat16>(in.integers, out.exact_mma[1]);
  probe_mma<Half>(in.reals, out.real_mma[0]);
  probe_mma<Bfloat16>(in.reals, out.real_mma[1]);
  atomic_add(&probe->totals[0], in.integers[0]);
  atomic_add(&probe->totals[1], 0x1p-130F);
  atomic_add_four(probe->four_totals, {in.integers[1], in.integers[2], 0x1p-130F, in.integers[3]});
}

const char* run_probe(Probe* probe) {
  Queue queue;
  launch(queue, probe_kernel,
         {.grid = {2, 3, 4}, .threads = Probe::kThreads, .shared_bytes = kMaxSharedBytes}, probe);
  return queue.error;
}

}  // namespace attncheck::inline ATTNCHECK_TARGET
