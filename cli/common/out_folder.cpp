// Locks the folder that --out names, and decides what becomes of the run that it holds.
//
// That run moves to earlier/N before the command does anything. From then on its pass cannot stand
// for the new run, however that one ends, and none of its results can be overwritten. It moves back
// if the command line was mistyped, and is deleted once the same command line has run to its end.
#include "cli/common/out_folder.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>

#include "cli/common/arguments.hpp"
#include "cli/common/earlier_runs.hpp"
#include "cli/common/out_files.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/files/tensor_file.hpp"
#include "fixtures/text.hpp"
#include "harness/channel.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

struct KernelDidNotLoad : UsageError {
  KernelDidNotLoad(const UsageError& error, std::string missing)
      : UsageError(error), missing(std::move(missing)) {}
  std::string missing;  // a kernel's name that stands for nothing, if there is one
};

// Whether a module or an adapter exists is not known here.
bool names_nothing(const std::string& name) {
  const std::string file = name.substr(0, name.rfind(':'));
  if (file != name && !file.ends_with(".py") && !file.ends_with(".so")) return false;
  std::error_code not_there;
  return !fs::exists(file, not_there) && !contains(bundled_kernel_names(), name);
}

// The lock is on the folder itself, so it leaves no file, and ends when the process does.
class LockedFolder {
 public:
  explicit LockedFolder(const fs::path& folder) {
    std::error_code not_there;
    for (fs::path above = folder; above.has_relative_path() && !fs::exists(above, not_there);
         above = above.parent_path())
      made_.push_back(above);
    make_folder(folder);
    const int fd = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
      throw UsageError(fmt::format("cannot open {}: {}", folder.string(), std::strerror(errno)));
    lock_ = Fd(fd, "open");
    // Where a lock does not reach, as across machines, ResultsFolder::open refuses the second run.
    if (flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) throw folder_in_use(folder);
  }
  LockedFolder(const LockedFolder&) = delete;
  LockedFolder& operator=(const LockedFolder&) = delete;
  // A command that has written nothing leaves no empty folder.
  ~LockedFolder() {
    for (const fs::path& folder : made_) rmdir(folder.c_str());
  }

 private:
  std::vector<fs::path> made_;
  Fd lock_;
};

void require_same_kind(const fs::path& folder, const std::optional<StoredRun>& earlier,
                       const std::string& command, const std::string& shard) {
  const auto refuse = [&](const std::string& what) {
    throw UsageError(fmt::format("--out {} holds {}: give another folder; `report` joins several",
                                 folder.string(), what));
  };
  if (!earlier) {
    for (const char* name : kReportFiles) {
      if (fs::exists(folder / name)) refuse(fmt::format("the {} of `report` or `campaign`", name));
    }
    return;
  }
  const bool same_kind = earlier->command_line.starts_with("attncheck " + command + " ") &&
                         earlier->shard == (shard.empty() ? "1/1" : shard);
  if (!same_kind && !earlier->kernels.empty())
    refuse("the results of `" + earlier->command_line + "`");
}

// The run that a folder held, while a new command runs there.
class EarlierRun {
 public:
  EarlierRun(fs::path folder, StoredRun run, std::string new_command_line)
      : folder_(std::move(folder)),
        run_(std::move(run)),
        line_(std::move(new_command_line)),
        kept_(new_earlier_folder(folder_)) {
    for (const char* name : kReportFiles) {
      if (!fs::exists(folder_ / name)) continue;
      reports_[name] = read_bytes(folder_ / name);
      fs::remove(folder_ / name);
    }
    move_run(folder_, kept_);
    record_no_start("the run ended before it had loaded its kernels");
  }

  // A command may end without running anything, as `regress --list` does.
  void after_end() const { has_started() ? tidy(true) : move_back(); }

  void after_error(const std::exception& error) const try {
    if (!has_started() && is_mistyped(error)) return move_back();
    if (!has_started()) record_no_start(error.what());
    tidy(false);
  } catch (const std::exception& further) {
    // It must not take the place of the first error.
    spdlog::warn("{}", printable(further.what()));
  }

 private:
  void move_back() const {
    move_run(kept_, folder_);
    for (const auto& [name, text] : reports_) write_atomically(folder_ / name, text);
    remove_empty(kept_);
  }

  [[nodiscard]] bool has_started() const { return fs::exists(folder_ / kResultsFile); }

  [[nodiscard]] bool is_repeated(const StoredRun& run) const {
    return is_same_command(run.command_line, line_);
  }

  // A command line that has run before holds no slip, and neither does a kernel's name that has.
  [[nodiscard]] bool is_mistyped(const std::exception& error) const {
    if (!dynamic_cast<const UsageError*>(&error) || is_repeated(run_)) return false;
    const auto* load = dynamic_cast<const KernelDidNotLoad*>(&error);
    if (!load) return true;
    return !load->missing.empty() && std::ranges::none_of(run_.kernels, [&](const auto& name) {
      return name == load->missing || name.starts_with(load->missing + ":");
    });
  }

  // A run.json without kernels, which `report` shows as not checked.
  void record_no_start(const std::string& cause) const {
    ResultsFolder(folder_, {.command = line_, .version = ATTNCHECK_VERSION}, {}).abandon(cause);
  }

  // Deletes the earlier runs that hold nothing, and those that this run has replaced.
  void tidy(bool ended) const {
    for (const fs::path& kept : earlier_folders(folder_)) {
      const auto run = stored_run(kept);
      if (run && (run->kernels.empty() || (ended && is_repeated(*run)))) delete_run(kept);
    }
    if (fs::exists(kept_)) spdlog::info("the earlier run is kept in {}", printable(kept_.string()));
  }

  fs::path folder_;
  StoredRun run_;
  std::string line_;
  fs::path kept_;
  std::map<std::string, std::string> reports_;
};

}  // namespace

int run_in_out_folder(const fs::path& folder, const std::string& command, const std::string& shard,
                      const std::string& command_line, const std::function<int()>& run) {
  if (folder.empty()) return run();
  const LockedFolder lock(folder);
  // These write no run there, only reports. `campaign` gives up the lock as it hands over to
  // Python, which starts `campaign-folder`.
  if (contains({"report", "campaign", "campaign-folder"}, command)) {
    require_own_reports(folder);
    return run();
  }
  require_own_files(folder);
  const auto stored = stored_run(folder);
  require_same_kind(folder, stored, command, shard);
  if (!stored) {
    // A run that was killed as it opened the folder has left it, empty.
    fs::remove(folder / kResultsFile);
    return run();
  }
  const EarlierRun earlier(folder, *stored, command_line);
  int status = 0;
  try {
    status = run();
  } catch (const std::exception& error) {
    earlier.after_error(error);
    throw;
  }
  earlier.after_end();
  return status;
}

std::vector<Kernel> load_kernels(const KernelArguments& arguments, size_t kept_workers) {
  arguments.check();
  try {
    return arguments.kernels(kept_workers);
  } catch (const UsageError& error) {
    const auto missing = std::ranges::find_if(arguments.names, names_nothing);
    throw KernelDidNotLoad(error, missing == arguments.names.end() ? "" : *missing);
  }
}

}  // namespace attncheck
