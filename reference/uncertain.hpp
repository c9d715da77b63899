// The fp64 arrays in which the linear family's values and errors are held.
#pragma once

#include <Eigen/Core>
#include <vector>

#include "reference/profile.hpp"
#include "reference/roundoff.hpp"

namespace attncheck {

using Matrix = Eigen::Array<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Vector = Eigen::ArrayXd;

}  // namespace attncheck
