// The entries of a file that are neither a tensor nor an option of the operator. Such an entry may
// be a result under another name, or an option that changes the result, so it withholds a pass
// unless it is known to be harmless or the user sets it aside.
#pragma once

#include "cli/compare/layouts.hpp"
#include "cli/compare/open_files.hpp"

namespace attncheck {

// Renames entries as --use says, then takes out those that --ignore matches and returns their
// names. Throws UsageError.
std::vector<std::string> select_entries(OpenFiles& files, const std::vector<std::string>& uses,
                                        const std::vector<std::string>& patterns);

// By its name: a step counter, position ids, a kernel's tile size.
bool changes_no_result(const std::string& name);

// By its type and shape, whatever its name: results are floats, with more than one axis.
bool may_be_a_result(const OpenFiles& files, const std::string& name);

// Whether it is a size or a layout, and the one that the tensors have.
bool repeats_the_shapes(const SavedValue& value, const Layout& layout);

// The first few, as in "a, b and 7 more".
std::string some_names(const std::vector<std::string>& names);

// Names them, and says what to do about them.
std::string describe_unread(const std::vector<std::string>& names);

}  // namespace attncheck
