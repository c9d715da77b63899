// A sequence that is cut in two, with its state carried over, gives what the whole does.
#pragma once

#include "reference/operator.hpp"

namespace attncheck::linear {

// For a case of two tokens or more, without varlen.
Equivalent cut(const Case& c);

}  // namespace attncheck::linear
