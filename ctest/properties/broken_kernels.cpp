// Kernels that are wrong, each in one way, and a right one.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <new>
#include <string_view>

#include "ctest/properties/emulation.hpp"

namespace attncheck::test {
namespace {

int64_t length(const attncheck_call* call, const char* tensor) {
  return attncheck_find_tensor(call, tensor)->shape[1];
}

const char* crashes(const attncheck_call* call) {
  if (length(call, "q") <= 20) return styled<Style{}>(call);
  std::puts("last words \x1b[2J");
  std::abort();
}

const char* hangs(const attncheck_call* call) {
  while (length(call, "k") > 2) pause();
  return styled<Style{}>(call);
}

const char* reports_an_error(const attncheck_call* call) {
  return length(call, "q") > 5 ? "too many resources requested for launch" : styled<Style{}>(call);
}

// A call with over 100 keys spoils every later one with fewer.
const char* remembers(const attncheck_call* call) {
  static bool spoilt = false;
  const bool many = length(call, "k") > 100;
  emulate(*call, {.dropped_keys = spoilt && !many});
  spoilt |= many;
  return nullptr;
}

const char* flaky(const attncheck_call* call) {
  static int calls = 0;
  emulate(*call, {.dropped_keys = ++calls % 2});
  return nullptr;
}

// For dense fp32 tensors. It keeps the first element of the output for each pair of lengths.
const char* caches(const attncheck_call* call) {
  static std::map<std::pair<int64_t, int64_t>, float> kept;
  emulate(*call, {});
  float& first = *static_cast<float*>(attncheck_find_tensor(call, "o")->data);
  first = kept.try_emplace({length(call, "q"), length(call, "k")}, first).first->second;
  return nullptr;
}

// It remembers the first element of V by its address, and gives NaN once that has changed.
const char* trusts_addresses(const attncheck_call* call) {
  static std::map<const void*, float> kept;
  emulate(*call, {});
  const auto* v = static_cast<const float*>(attncheck_find_tensor(call, "v")->data);
  if (kept.try_emplace(v, *v).first->second != *v)
    *static_cast<float*>(attncheck_find_tensor(call, "o")->data) = NAN;
  return nullptr;
}

// Right, but its device has room for one call at a time, which holds a lock on the file $ROOM.
const char* needs_room(const attncheck_call* call) {
  const char* path = std::getenv("ROOM");
  if (path == nullptr) return "ROOM is not set";
  const int room = open(path, O_RDONLY);
  const bool taken = flock(room, LOCK_EX | LOCK_NB) != 0;
  if (!taken) usleep(100'000);
  close(room);
  if (taken) throw std::bad_alloc();
  return styled<Style{}>(call);
}

bool groups_heads(const attncheck_call* call) {
  return attncheck_find_option(call, "hq")->number != attncheck_find_option(call, "hkv")->number;
}

// It adds the seed of each such case to the file $CRASH_LOG.
const char* crashes_with_gqa(const attncheck_call* call) {
  const char* path = std::getenv("CRASH_LOG");
  if (path == nullptr) return "CRASH_LOG is not set";
  if (!groups_heads(call)) return styled<Style{}>(call);
  std::ofstream(path, std::ios::app) << attncheck_find_option(call, "seed")->text << '\n';
  std::abort();
}

// Two of its faults give the same symptom: a frequent one at an edge, and a rare one.
const char* four_faults(const attncheck_call* call) {
  const DLTensor* q = attncheck_find_tensor(call, "q");
  if (reinterpret_cast<uintptr_t>(q->data) % 16 != 0) std::abort();
  const bool edge = attncheck_find_option(call, "scale")->number <= 0;
  const bool rare = groups_heads(call) && q->shape[1] > 20 &&
                    std::string_view(attncheck_find_option(call, "causal")->text) == "top_left";
  emulate(*call, {.diagonal_shift = rare, .dk_factor = q->shape[0] == 3 ? 2.0F : 1.0F});
  if (edge) emulate(*call, {.dropped_keys = 1});
  return nullptr;
}

// Both of its faults make o wrong: one in every third call, and one with GQA.
const char* flaky_and_steady(const attncheck_call* call) {
  static int calls = 0;
  emulate(*call,
          {.dropped_keys = calls++ % 3 == 0 || (groups_heads(call) && length(call, "q") < 20)});
  return nullptr;
}

// Its values are wrong with GQA, or else in a tail, and so in the smallest case too.
template <bool InTail>
const char* overwrites_k(const attncheck_call* call) {
  emulate(*call, {.dropped_keys = InTail ? length(call, "k") % 8 != 0 : groups_heads(call)});
  const DLTensor* k = attncheck_find_tensor(call, "k");
  if (k->shape[0] * k->shape[1] > 0) *static_cast<unsigned char*>(k->data) ^= 1;
  return nullptr;
}

// Its values are wrong in every case, and it reports an error with GQA.
const char* wrong_and_raises(const attncheck_call* call) {
  if (groups_heads(call)) return "groups are not implemented";
  emulate(*call, {.dropped_keys = 1});
  return nullptr;
}

// With over 20 keys, it is wrong on the data of about one seed in four.
const char* wrong_by_chance(const attncheck_call* call) {
  const auto seed = uint32_t(attncheck_find_option(call, "seed")->number);
  const auto mixed =
      uint32_t(seed + 7 * length(call, "q") + attncheck_find_tensor(call, "q")->shape[3]);
  emulate(*call, {.dropped_keys = length(call, "k") > 20 && mixed * 0x9e3779b9U >> 30 == 0});
  return nullptr;
}

const char* slow(const attncheck_call* call) {
  usleep(100'000);
  return styled<Style{}>(call);
}

attncheck_kernel refusing() {
  attncheck_kernel kernel = describe("refuses", "fp32", nullptr, styled<Style{}>);
  kernel.supports = [](const attncheck_call*) { return "no back end has this operator"; };
  return kernel;
}

}  // namespace
}  // namespace attncheck::test

const attncheck_kernel* const* attncheck_kernels() {
  using namespace attncheck::test;
  static const std::array kernels{
      describe("drops_last_key", "fp32", nullptr, styled<Style{.dropped_keys = 1}>),
      describe("leaves_last_row", "fp32", nullptr, styled<Style{.unwritten_rows = 1}>),
      describe("shifts_diagonal", "fp32", nullptr, styled<Style{.diagonal_shift = 1}>),
      describe("scales_dk", "tensor_core", "dtype=bf16 mixed=0",
               styled<Style{.weights = true, .dk_factor = 1.01F}>),
      describe("truncates", "tensor_core", "dtype=bf16 mixed=0",
               styled<Style{.weights = true, .truncated_output = true}>),
      describe("crashes", "fp32", nullptr, crashes),
      describe("crashes_with_gqa", "fp32", nullptr, crashes_with_gqa),
      describe("right", "fp32", nullptr, styled<Style{}>),
      describe("hangs", "fp32", nullptr, hangs),
      describe("reports_an_error", "fp32", nullptr, reports_an_error),
      describe("remembers", "fp32", nullptr, remembers),
      describe("flaky", "fp32", nullptr, flaky),
      describe("caches", "fp32", nullptr, caches),
      describe("trusts_addresses", "fp32", "dtype=fp32", trusts_addresses),
      describe("needs_room", "fp32", nullptr, needs_room),
      describe("four_faults", "fp32", nullptr, four_faults),
      describe("flaky_and_steady", "fp32", nullptr, flaky_and_steady),
      describe("overwrites_k", "fp32", nullptr, overwrites_k<false>),
      describe("overwrites_k_and_drops_tail", "fp32", nullptr, overwrites_k<true>),
      describe("wrong_and_raises", "fp32", nullptr, wrong_and_raises),
      describe("wrong_by_chance", "fp32", nullptr, wrong_by_chance),
      describe("slow", "fp32", nullptr, slow),
      refusing(),
  };
  static std::array<const attncheck_kernel*, kernels.size() + 1> list{};
  for (size_t i = 0; i < kernels.size(); ++i) list[i] = &kernels[i];
  return list.data();
}
