// The definition of the linear family's operators: plain loops over tokens, in fp64.
#pragma once

#include "fixtures/case.hpp"

namespace attncheck {

// Every output and wanted gradient of the case, with 0 for the tokens that no sequence uses.
// It keeps every state of a head for the backward pass, so it suits the sizes of tests only.
Arrays linear_formula(const Case& c, const Arrays& inputs);

}  // namespace attncheck
