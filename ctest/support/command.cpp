// Runs the built command as a user would.
#include "ctest/support/command.hpp"

#include <sys/wait.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "fixtures/text.hpp"

namespace attncheck::test {

namespace fs = std::filesystem;

std::ostream& operator<<(std::ostream& stream, const Ran& ran) {
  return stream << "exit status " << ran.status << "\n" << ran.out << ran.err;
}

std::string executable() { return ATTNCHECK_EXECUTABLE; }
fs::path source_dir() { return ATTNCHECK_SOURCE_DIR; }

Ran shell(const std::string& command) {
  const Scratch scratch;
  const std::string path = shell_quote(fs::path(executable()).parent_path().string());
  const std::string line = "(PATH=" + path + ":$PATH; " + command + "\n) </dev/null >" +
                           shell_quote(scratch / "out") + " 2>" + shell_quote(scratch / "err");
  // NOLINTNEXTLINE(bugprone-command-processor): the tests are shell lines
  const int status = std::system(line.c_str());
  return {WEXITSTATUS(status), read_file(scratch / "out"), read_file(scratch / "err")};
}

Ran attncheck(const std::vector<std::string>& arguments) {
  std::string command = "attncheck";
  for (const auto& argument : arguments) command += " " + shell_quote(argument);
  return shell(command);
}

std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

Scratch::Scratch() {
  std::string pattern = fs::temp_directory_path() / "attncheck-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  path_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::string Scratch::write(const std::string& name, const std::string& text) const {
  fs::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << text;
  return path_ / name;
}

}  // namespace attncheck::test
