// Runs the built command as a user would, and keeps a test's files apart.
#pragma once

#include <filesystem>
#include <ostream>
#include <string>
#include <vector>

namespace attncheck::test {

struct Ran {
  int status;
  std::string out;
  std::string err;
};

std::ostream& operator<<(std::ostream& stream, const Ran& ran);

std::string executable();
std::filesystem::path source_dir();

// With the built attncheck first on the PATH.
Ran shell(const std::string& command);
Ran attncheck(const std::vector<std::string>& arguments);

std::string read_file(const std::filesystem::path& path);

// A new folder, removed with all that it holds.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  std::string operator/(const std::string& name) const { return path_ / name; }
  // Returns the file's path.
  std::string write(const std::string& name, const std::string& text) const;  // NOLINT(*-nodiscard)

 private:
  std::filesystem::path path_;
};

}  // namespace attncheck::test
