// Kernels that are Python functions: their names, and the command that starts their worker.
#pragma once

#include <optional>
#include <string>

#include "harness/kernel.hpp"

namespace attncheck::inline harness {

// True for file.py:function, module:function, an adapter, and a function that was pickled.
bool is_python(const std::string& name);

// $ATTNCHECK_PYTHON, or python3.
std::string python_interpreter();

// Imports `main` from a module of the executable's package, and makes the call. Words that are
// appended become sys.argv[2:]. `on_exception` is the statement that handles an exception `e`.
std::vector<std::string> python_entry(const std::string& executable, const std::string& module,
                                      const std::string& call,
                                      const std::string& on_exception = "raise");

// Declarations, as in "layout=bhtd", may be appended, and a later one replaces an earlier one of
// its key. To try other declarations, start a worker with them: that is a fork, not a new import.
// Throws UsageError for a misspelt adapter.
std::vector<std::string> python_command(const KernelRequest& request);

// Starts a worker for the function that defines an operator. See formula.hpp.
std::vector<std::string> formula_command(const std::string& name, const std::string& executable);

// The declarations at the end of such a command; nothing for any other command.
std::optional<std::vector<std::string>> python_declarations(
    const std::vector<std::string>& command);

// What such a worker asks for at its start, as JSON: the operators' signatures, which are too long
// for a command line, and the timing method.
std::string python_tables();

}  // namespace attncheck::inline harness
