// Finds a kernel's first sources from its name, and follows their includes and imports.
#include "cli/gate/sources.hpp"

#include <climits>

#include "cli/gate/plugin_file.hpp"
#include "fixtures/files/tensor_file.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;

bool has(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

class Search {
 public:
  explicit Search(const Repository& repository) : repository_(repository) {}

  Sources run(const std::string& kernel) && {
    const std::string file = kernel.substr(0, kernel.rfind(':'));
    if (const std::string plugin = plugin_path(kernel); !plugin.empty()) {
      start_at_plugin(plugin);
    } else if (file != kernel || file.ends_with(".py")) {
      start_at_python(file);
    } else {
      start_at_bundled(kernel);
    }
    if (waiting_.empty()) sources_.doubt = "its sources were not found";
    while (!waiting_.empty()) {
      const std::string next = std::move(waiting_.back());
      waiting_.pop_back();
      const std::string text = read_bytes(repository_.root / next);
      next.ends_with(".py") ? follow_imports(next, text) : follow_includes(next, text);
    }
    return std::move(sources_);
  }

 private:
  void add(const std::string& file) {
    if (!sources_.files.insert(file).second) return;
    waiting_.push_back(file);
    if (fs::is_symlink(repository_.root / file)) add(in_repository(repository_.root / file));
  }

  // Search paths are unknown, so every file of that name counts.
  bool add_named(const std::string& name) {
    const auto found = repository_.named.find(name);
    if (found == repository_.named.end()) return false;
    for (const auto& file : found->second) add(file);
    return true;
  }

  [[nodiscard]] std::string in_repository(const std::string& path) const {
    return fs::relative(fs::absolute(path), repository_.root);
  }

  // A symbol table names each source file; nvcc's name for a.cu is tmpxft_..._a.cudafe1.cpp.
  void start_at_plugin(const std::string& path) {
    sources_.files.insert(in_repository(path));
    const std::string bytes = read_bytes(path);
    bool has_files = false;
    std::set<std::string> words;
    for (size_t start = 0, end = 0; start < bytes.size(); start = end + 1) {
      end = std::min(bytes.find('\0', start), bytes.size());
      const std::string_view word(bytes.data() + start, end - start);
      has_files |= word == "crtstuff.c";
      if (word.size() <= NAME_MAX && has(word, ".c")) words.emplace(word);
    }
    if (!has_files) sources_.doubt = "it is stripped of the names of its sources";
    for (const auto& [name, files] : repository_.named) {
      if (!contains({".c", ".cc", ".cpp", ".cxx", ".cu"}, fs::path(name).extension().string()))
        continue;
      // The linker stores a name that ends another one only as part of that.
      const auto names_it = [&, own = name](const std::string& word) {
        return word.ends_with(own) || word.ends_with(own + "dafe1.cpp");
      };
      if (std::ranges::any_of(words, names_it)) add_named(name);
    }
  }

  void start_at_python(const std::string& module) {
    sources_.python = true;
    if (!module.ends_with(".py")) {
      for (const auto& part : split(module, ".")) add_named(part + ".py");
    } else if (const std::string file = in_repository(module); !file.starts_with("../")) {
      add(file);
    }
  }

  // Only attncheck's own repository has these.
  void start_at_bundled(const std::string& kernel) {
    if (!fs::exists(repository_.root / "kernels/bundled.cpp")) return;
    for (const auto& [name, files] : repository_.named) {
      for (const auto& file : files) {
        if (file.starts_with("kernels/") && file.ends_with(".cu") &&
            has(read_bytes(repository_.root / file), '"' + kernel + '"'))
          add(file);
      }
    }
  }

  void follow_includes(const std::string& file, const std::string& text) {
    for (const auto& line : split(text, "\r\n")) {
      const size_t hash = line.find_first_not_of(" \t\xEF\xBB\xBF");
      if (hash == std::string::npos || line[hash] != '#') continue;
      const auto words = split(line.substr(hash + 1), " \t<>\"");
      if (words.empty() || words[0] != "include") continue;
      const size_t open = line.find_first_of("<\"");
      const auto named = split(open == std::string::npos ? "" : line.substr(open), "<>\"");
      const std::string name = named.empty() ? "" : fs::path(named[0]).filename().string();
      const bool found = add_named(name);
      if (named.empty() || (!found && line[open] == '"' && name != "attncheck_kernel.h"))
        sources_.doubt = "a file that " + file + " includes was not found";
    }
  }

  void follow_imports(const std::string& file, const std::string& text) {
    // Importing a module runs the __init__.py of each package above it.
    for (fs::path folder = fs::path(file).parent_path(); !folder.empty();
         folder = folder.parent_path()) {
      if (fs::exists(repository_.root / folder / "__init__.py")) add(folder / "__init__.py");
    }
    bool continued = false;
    bool in_brackets = false;
    for (const auto& whole : split(text, "\r\n")) {
      const std::string line = whole.substr(0, whole.find('#'));
      const auto words = split(line, " \t.,;:()\\\xEF\xBB\xBF");
      if (!continued && !contains(words, "import") && (words.empty() || words[0] != "from"))
        continue;
      for (const auto& word : words) add_named(word + ".py");
      if (has(line, "*")) add_submodules(words);
      in_brackets = (in_brackets || has(line, "(")) && !has(line, ")");
      continued = in_brackets || line.ends_with('\\');
    }
  }

  // `from package import *` loads whichever of them __all__ names.
  void add_submodules(const Strings& packages) {
    for (const auto& [name, files] : repository_.named) {
      for (const auto& file : files) {
        if (file.ends_with(".py") &&
            contains(packages, fs::path(file).parent_path().filename().string()))
          add(file);
      }
    }
  }

  const Repository& repository_;
  Sources sources_;
  Strings waiting_;
};

}  // namespace

Repository::Repository(fs::path root, const Strings& files) : root(std::move(root)) {
  for (const auto& file : files) {
    const fs::path path(file);
    const bool package = path.filename() == "__init__.py";
    named[package ? path.parent_path().filename().string() + ".py" : path.filename().string()]
        .insert(file);
  }
}

bool Repository::watches(const fs::path& file) const {
  const fs::path given = fs::absolute(file).lexically_normal();
  return watched.contains(given.lexically_relative(root)) &&
         watched.contains(fs::relative(fs::absolute(file), root));
}

Sources find_sources(const std::string& kernel, const Repository& repository) {
  return Search(repository).run(kernel);
}

}  // namespace attncheck
