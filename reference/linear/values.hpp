// The values of the linear family's inputs, which keep each recurrence stable.
#pragma once

#include "fixtures/case.hpp"

namespace attncheck::linear {

// The choices of the option `gates`.
std::vector<std::string> gate_regimes();

RowMaker normal_rows(const Case& c);
// The case's pattern for a tensor [b, t, channels].
RowMaker headless_rows(const Case& c);

RowMaker gate_rows(const Case& c);
RowMaker raw_gate_rows(const Case& c);
RowMaker gate_bias_rows(const Case& c);
RowMaker log_rate_rows(const Case& c);

RowMaker feature_rows(const Case& c);
RowMaker gla_key_rows(const Case& c);
RowMaker unit_key_rows(const Case& c);
RowMaker beta_rows(const Case& c);
RowMaker slot_rows(const Case& c);
RowMaker rwkv7_a_rows(const Case& c);
RowMaker rwkv7_b_rows(const Case& c);

// Mamba's Δ, its bias, and A.
RowMaker step_rows(const Case& c);
RowMaker raw_step_rows(const Case& c);
RowMaker step_bias_rows(const Case& c);
RowMaker rate_rows(const Case& c);

}  // namespace attncheck::linear
