// Other ways to ask a kernel for the same result, which every operator can use.
#pragma once

#include "reference/operator.hpp"

namespace attncheck {

// The same inputs with another value of an option that changes no mathematics.
Equivalent with_option(const Case& c, const std::string& option, const std::string& value);

// A block of every input, for a case of its own: `start` gives the first index along each named
// dimension.
Arrays cut_inputs(const Case& part, const std::map<std::string, int64_t>& start,
                  const Arrays& inputs);

// Runs such a block. Only results that have all the named dimensions are replaced.
void redo_part(const RunKernel& run, const Case& part, const std::map<std::string, int64_t>& start,
               const Arrays& inputs, Arrays& results);

// One sequence alone; ragged sequences one by one at their own lengths; packed against padded;
// paged against contiguous.
std::vector<Equivalent> sequence_equivalents(const Case& c);

}  // namespace attncheck
