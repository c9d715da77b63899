// Hands a campaign over to Python.
#include "cli/campaign.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <cstring>

#include "cli/arguments.hpp"
#include "fixtures/errors.hpp"
#include "properties/python.hpp"

namespace attncheck {

void become_campaign(const std::vector<std::string>& arguments) {
  auto words = python_entry(own_executable(), "_campaign", "sys.exit(main(sys.argv[2:]))");
  // Python's own status for an exception, 1, would say that a kernel has failed.
  words[2] = "try: " + words[2] +
             "\nexcept Exception as e: print(f'error: {type(e).__name__}: {e}', file=sys.stderr); "
             "sys.exit(3)";
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  setenv("ATTNCHECK_EXECUTABLE", own_executable().c_str(), 1);
  execvp(pointers[0], pointers.data());
  throw EnvironmentError(fmt::format("cannot start {}: {}", words[0], std::strerror(errno)));
}

}  // namespace attncheck
