// Decoding with a pool of states, as one layer round a recurrence of the linear family.
#pragma once

#include "reference/operator.hpp"

namespace attncheck {

// Gives a signature with `initial_state` and `final_state` the options of a pool.
Signature with_pool(Signature signature);

// `scan` for a case without a pool. With one, the states come from the pool and go back into it.
Evaluate through_pool(Evaluate scan);

// The work of a case whose scan alone takes `scan_work`.
double work_with_pool(const Case& c, double scan_work);

// Those of add_pool_mistakes, and a pool whose last two axes are the other way round.
void add_pooled_scan_mistakes(std::vector<Mistake>& all, const Case& c, const Evaluate& right);

}  // namespace attncheck
