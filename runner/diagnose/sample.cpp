// Calls a kernel for a sample.
#include "runner/diagnose/sample.hpp"

#include <spdlog/spdlog.h>

#include <cmath>

#include "fixtures/inputs.hpp"
#include "fixtures/phase.hpp"

namespace attncheck::inline runner {

bool Sampler::is_open(const Case& c) const { return inconsistency(c).empty() && kernel.takes(c); }

Sample Sampler::take(Sample planned) const {
  Sample sample = std::move(planned);
  if (sample.inputs.empty()) sample.inputs = make_inputs(sample.c, execution.threads);
  Trial trial(kernel, pool, sample.c, execution, &sample.inputs);
  sample.c = trial.c;
  try {
    const Call call = trial.call();
    Arena arena(call, kernel, execution.threads);
    Phase::count_call();
    const Reply reply = trial.send(*pool.lease(), call, arena);
    spdlog::debug("sample: {} {}", reply.status, sample.c.line());
    if (reply.status == "ok") {
      std::vector<Finding> ignored;
      sample.outputs = arena.collect(ignored);
      trial.adopt_dtypes(reply, sample.outputs);
      if (const Operand* observed = observed_operand(sample.c)) {
        Array chosen = trial.observe(sample.c);
        sample.inputs[observed->name] = std::move(chosen);
      }
    }
    sample.status = reply.status;
    sample.seconds = reply.seconds;
  } catch (const Trial::Ended&) {
    sample.status = "unsupported";
  }
  return sample;
}

Expectations Sampler::right_values(const Sample& sample, const Case& c) const {
  Numerics numerics = numerics_for(c, kernel.profile);
  numerics.bounds = false;
  return kernel.op->evaluate(c, sample.inputs, numerics, execution.threads);
}

double distance(const Array& got, const Array& right) {
  double errors = 0;
  double sizes = 0;
  for (int64_t i = 0; i < right.size(); ++i) {
    if (!std::isfinite(right.values[i])) continue;
    const double error = got.values[i] - right.values[i];
    errors += error * error;
    sizes += right.values[i] * right.values[i];
  }
  return errors == 0 ? 0 : std::isnan(errors) ? INFINITY : std::sqrt(errors / sizes);
}

}  // namespace attncheck::inline runner
