// Times an operator's reference on one case, and prints the result as one line of JSON.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <ctime>
#include <fstream>

#include "fixtures/errors.hpp"
#include "fixtures/inputs.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/text.hpp"
#include "reference/operator.hpp"
#include "reference/softmax/gpu/gpu.hpp"

namespace attncheck {
namespace {

constexpr const char* kUsage =
    "usage: time_reference CASE THREADS bounds|values|gpu REPEATS [PROFILE]\n"
    "  as in: time_reference 'softmax_attention hq=4 tq=1024 d=128' 16 bounds 3";

// getrusage would count the peak of the process that started this one, too.
double peak_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) continue;
  double kib = NAN;
  status >> kib;
  return 1024 * kib;
}

double bytes(const Array& array) { return double(array.size()) * sizeof(double); }

double bytes(const Expected& x) {
  return bytes(x.value) + bytes(x.sigma) + bytes(x.systematic) + bytes(x.guess) +
         double(x.coherence.size()) * sizeof(float);
}

// A time counts only if all the work was done. Some gradients of the first token are exactly 0.
void require_evaluated(const std::string& name, const Expected& x, bool bounds) {
  const int64_t width = x.value.shape[3];
  for (int64_t row = 0; row < x.value.rows(); ++row) {
    const auto of = [&](const Array& all) {
      return std::span(all.values).subspan(row * width, width);
    };
    const auto blank = [&](const Array& all) { return std::ranges::count(of(all), 0.0) == width; };
    const bool first_token = x.value.shape[1] > 1 && unflatten(x.value.shape, row * width)[1] == 0;
    if ((blank(bounds ? x.systematic : x.value) && !first_token) ||
        (bounds && std::ranges::count(of(x.systematic), INFINITY) > 0)) {
      throw UsageError(fmt::format("row {} of {} was not evaluated: time a dense case", row, name));
    }
  }
}

int positive(const std::string& word) {
  const int number = int(parse_integer(word).value_or(0));
  if (number < 1) throw UsageError(kUsage);
  return number;
}

void time_reference(const std::vector<std::string>& words) {
  if (words.size() < 4 || words.size() > 5 ||
      (words[2] != "bounds" && words[2] != "values" && words[2] != "gpu")) {
    throw UsageError(kUsage);
  }
  const Case c = parse_case(words[0]);
  const int threads = positive(words[1]);
  const int repeats = positive(words[3]);
  Numerics numerics = numerics_for(c, words.size() > 4 ? words[4] : "default");
  numerics.bounds = words[2] != "values";
  const std::unique_ptr<Gpu> gpu = words[2] == "gpu" ? open_gpu() : nullptr;
  numerics.gpu = gpu.get();

  const Arrays inputs = make_inputs(c, threads);
  double tensors = 0;
  for (const auto& [name, input] : inputs) tensors += bytes(input);
  double seconds = INFINITY;
  double cpu_seconds = INFINITY;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    const std::clock_t cpu_start = std::clock();
    const Expectations results = operator_of(c).evaluate(c, inputs, numerics, threads);
    cpu_seconds = std::min(cpu_seconds, double(std::clock() - cpu_start) / CLOCKS_PER_SEC);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    seconds = std::min(seconds, elapsed.count());
    if (repeat > 0) continue;
    for (const auto& [name, expected] : results) {
      if (gpu && !expected.from_gpu) throw UsageError("the reference left this case to the CPU");
      require_evaluated(name, expected, numerics.bounds);
      tensors += bytes(expected);
    }
  }
  fmt::print(
      "{{\"seconds\": {:.4g}, \"cpu_seconds\": {:.4g}, \"tensors_mib\": {:.0f}, "
      "\"beyond_tensors_mib\": {:.0f}}}\n",
      seconds, cpu_seconds, tensors / 0x1p20, (peak_bytes() - tensors) / 0x1p20);
}

}  // namespace
}  // namespace attncheck

int main(int argc, char** argv) {
  attncheck::keep_freed_memory();
  try {
    attncheck::time_reference({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 2;
  }
}
