// Each part of a kernel must be a file that git watches, or have its version in the baseline.
#include "cli/gate/unseen_by_git.hpp"

#include <fmt/core.h>

#include "cli/common/arguments.hpp"
#include "cli/gate/plugin_file.hpp"
#include "fixtures/files/tensor_file.hpp"
#include "fixtures/text.hpp"
#include "harness/formula.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;

// Modules through which a kernel reaches no file and no environment variable.
const Strings kHarmlessModules{"__future__",  "abc",     "attncheck", "collections", "contextlib",
                               "dataclasses", "enum",    "functools", "itertools",   "logging",
                               "math",        "numbers", "operator",  "typing",      "warnings"};

// The ways in which Python itself and the frameworks read files or run code from elsewhere.
const Strings kLoaders{"open(",     "exec(",       "eval(",        "__import__",   "load(",
                       "loadtxt",   "genfromtxt",  "fromfile",     "from_file",    "memmap",
                       "torch.ops", "torch.hub",   "load_library", "load_package", "cpp_extension",
                       "ctypeslib", "import load", "extern_libs"};

std::string loader_in(const std::string& code) {
  for (const std::string& loader : kLoaders) {
    for (size_t at = code.find(loader); at != code.npos; at = code.find(loader, at + 1)) {
      // The `load` of Triton and Pallas reads a tensor.
      const std::string_view before(code.data(), at);
      if (!before.ends_with("tl.") && !before.ends_with("pl.")) return split(loader, "(")[0];
    }
  }
  return "";
}

// The first part of each module's name in `import a.b, c as d` and `from a.b import c`.
Strings imported_packages(const std::string& code) {
  Strings packages;
  for (const auto& statement : split(code, "\n;:")) {
    const Strings words = split(statement, " \t(");
    if (words.size() > 2 && words[0] == "from" && words[2].starts_with("import")) {
      if (words[1][0] != '.') packages.push_back(split(words[1], ".")[0]);
    } else if (!words.empty() && words[0] == "import") {
      for (const auto& module : split(statement.substr(statement.find("import") + 6), ",")) {
        if (const Strings parts = split(module, " \t."); !parts.empty())
          packages.push_back(parts[0]);
      }
    }
  }
  return packages;
}

// Without comments, and with continued lines joined.
std::string code_of(const fs::path& file) {
  std::string code;
  for (const auto& line : split(read_bytes(file), "\r\n\xEF\xBB\xBF")) {
    // After a quote, a '#' may be part of a string.
    const size_t mark = line.find_first_of("#'\"");
    code += mark != line.npos && line[mark] == '#' ? line.substr(0, mark) : line;
    code += '\n';
    if (code.ends_with("\\\n")) code.replace(code.size() - 2, 2, " ");
  }
  return code;
}

// Looks for modules where the worker finds them first: beside the kernel's file or package, and
// then in the current folder. Any other module is an installed one.
class PythonSearch {
 public:
  PythonSearch(const Kernel& kernel, const Repository& repository)
      : kernel_(kernel), repository_(repository) {}

  std::string run(const Sources& sources) && {
    const std::string place = kernel_.name.substr(0, kernel_.name.rfind(':'));
    if (place.ends_with(".py")) {
      require_watched(place);
      fs::path top = fs::weakly_canonical(fs::absolute(place));
      while (top.has_relative_path() && is_package(top.parent_path())) top = top.parent_path();
      folders_.insert(folders_.begin(), top.parent_path());
      if (is_package(top)) find_module(top.filename());
    } else if (!find_module(place.substr(0, place.find('.')))) {
      return "it is part of an installed package";
    }
    for (const auto& file : sources.files) {
      require_watched(repository_.root / file);
      check_code(file);
    }
    return unseen_;
  }

 private:
  static bool is_package(const fs::path& folder) { return fs::exists(folder / "__init__.py"); }

  void note(const std::string& part) {
    if (unseen_.empty()) unseen_ = part;
  }

  void require_watched(const fs::path& file) {
    if (!repository_.watches(file))
      note("git does not track " +
           fs::absolute(file).lexically_proximate(folders_.back()).string());
  }

  void check_package(const fs::path& package) {
    for (const auto& entry : fs::recursive_directory_iterator(package)) {
      if (entry.is_symlink() || contains({".py", ".so"}, entry.path().extension().string()))
        require_watched(entry);
    }
  }

  bool find_module(const std::string& name) {
    if (own_.contains(name)) return true;
    for (const fs::path& folder : folders_) {
      for (const fs::path& path : fs::directory_iterator(folder)) {
        const std::string file = path.filename();
        if (file == name && is_package(path)) {
          check_package(path);
        } else if (file == name + ".py" ||
                   (file.starts_with(name + ".") && file.ends_with(".so"))) {
          require_watched(path);
        } else {
          continue;
        }
        own_.insert(name);
      }
    }
    return own_.contains(name);
  }

  void check_code(const std::string& file) {
    const std::string code = code_of(repository_.root / file);
    if (const std::string loader = loader_in(code); !loader.empty())
      note(fmt::format("{} uses `{}`, and may read any file", file, loader));
    for (const auto& package : imported_packages(code)) {
      if (!find_module(package) && !contains(kHarmlessModules, package) &&
          !kernel_.versions.contains(package))
        note(fmt::format("{} imports {}, which may bring in what git does not see", file, package));
    }
  }

  const Kernel& kernel_;
  const Repository& repository_;
  std::vector<fs::path> folders_{fs::current_path()};
  std::set<std::string> own_;  // the modules that were found in these folders
  std::string unseen_;
};

// Compiler flags, generated headers and installed headers all show in the digest.
std::string unseen_in_plugin(const Kernel& kernel, const Record& record,
                             const Repository& repository) {
  const std::string path = plugin_path(kernel.name);
  if (const std::string other = loaded_code(path); !other.empty()) return "it loads " + other;
  if (repository.watches(path) || record.build == build_digest(kernel.name)) return "";
  return "it is not the build that the baseline recorded";
}

}  // namespace

std::string unseen_part(const Kernel& kernel, const Sources& sources, const Repository& repository,
                        const Baseline& baseline) try {
  const Record* record = baseline.find(kernel);
  if (!record || record->kernel.place() != kernel.place())
    return "no baseline has a record of it on this device";
  if (record->kernel.versions != kernel.versions || record->kernel.profile != kernel.profile ||
      record->attncheck != ATTNCHECK_VERSION || record->flags != join(kernel.flags, " "))
    return "the baseline recorded it with other versions or another profile or declaration";
  if (formula_of(*kernel.op) != nullptr) return "its formula may have changed";
  if (!plugin_path(kernel.name).empty()) return unseen_in_plugin(kernel, *record, repository);
  if (sources.python) return PythonSearch(kernel, repository).run(sources);
  const bool built_here = own_executable().starts_with((repository.root / "").string());
  return built_here && !sources.files.empty() ? "" : "it was not built from this repository";
} catch (const fs::filesystem_error& error) {
  return error.path1().string() + " cannot be read";
}

}  // namespace attncheck
