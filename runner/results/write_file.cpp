// Writes a draft beside a file, and then gives it the file's name.
#include "runner/results/write_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <random>

#include "fixtures/errors.hpp"
#include "harness/channel.hpp"

namespace attncheck::inline runner {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void cannot_write(const fs::path& path, const char* cause = std::strerror(errno)) {
  throw UsageError(fmt::format("cannot write {}: {}", path.string(), cause));
}

// What a symbolic link points to, even if that does not exist yet.
fs::path behind_links(fs::path path) {
  std::error_code error;
  if (fs::status(path, error).type() == fs::file_type::none)
    cannot_write(path, error.message().c_str());
  while (fs::is_symlink(path)) path = path.parent_path() / fs::read_symlink(path);
  return path;
}

// The whole text, on the disk of its target. The draft has no name while it is written, so that a
// kill leaves nothing behind. Only where the file system cannot do that, as on NFS, it has one.
class Draft {
 public:
  Draft(const fs::path& path, const std::string& text) : path_(path), target_(behind_links(path)) {
    const fs::path folder = fs::absolute(target_).parent_path();
    name_.path = folder / fmt::format(".attncheck-{:08x}.tmp", std::random_device()());
    const int unnamed = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    const int fd = unnamed >= 0
                       ? unnamed
                       : open(name_.path.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    require(fd >= 0);
    const Fd file(fd, "open");
    take_owner_and_mode(fd);
    for (size_t done = 0; done < text.size();) {
      const ssize_t written = TEMP_FAILURE_RETRY(write(fd, text.data() + done, text.size() - done));
      require(written > 0);
      done += written;
    }
    require(fsync(fd) == 0);
    require(unnamed < 0 || linkat(AT_FDCWD, fmt::format("/proc/self/fd/{}", fd).c_str(), AT_FDCWD,
                                  name_.path.c_str(), AT_SYMLINK_FOLLOW) == 0);
  }

  void replace_target() const { require(std::rename(name_.path.c_str(), target_.c_str()) == 0); }

  // Local file systems have the first call, and NFS has the second.
  [[nodiscard]] bool become_new_target() const {
    const char* draft = name_.path.c_str();
    const bool made =
        renameat2(AT_FDCWD, draft, AT_FDCWD, target_.c_str(), RENAME_NOREPLACE) == 0 ||
        (errno != EEXIST && link(draft, target_.c_str()) == 0);
    require(made || errno == EEXIST);
    return made;
  }

 private:
  struct TemporaryName {
    ~TemporaryName() { unlink(path.c_str()); }
    fs::path path;
  };

  void require(bool succeeded) const {
    if (!succeeded) cannot_write(path_);
  }

  void take_owner_and_mode(int fd) const {
    struct stat old{};
    if (stat(target_.c_str(), &old) != 0) return;
    if (!S_ISREG(old.st_mode)) cannot_write(path_, "it is not a regular file");
    // Only root may give a file away, and not every file system has owners or modes.
    std::ignore = fchown(fd, geteuid() == 0 ? old.st_uid : uid_t(-1), old.st_gid);
    fchmod(fd, old.st_mode & ALLPERMS);
  }

  fs::path path_;  // as the user gave it
  fs::path target_;
  TemporaryName name_;
};

bool is_file_at(int fd, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(fd, &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

}  // namespace

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error)
    throw UsageError(
        fmt::format("cannot make the folder {}: {}", folder.string(), error.message()));
}

void write_atomically(const fs::path& path, const std::string& text) {
  Draft(path, text).replace_target();
}

bool write_new_file(const fs::path& path, const std::string& text) {
  return Draft(path, text).become_new_target();
}

// The lock is on the file itself, so there is no lock file to leave behind. A turn of the loop is
// repeated when another process has made or replaced the file meanwhile.
void update_file(const fs::path& path, const std::function<std::string(bool exists)>& revise) {
  while (true) {
    // NFS locks only a file that is open for writing.
    const int fd =
        open(path.c_str(), (access(path.c_str(), W_OK) == 0 ? O_RDWR : O_RDONLY) | O_CLOEXEC);
    if (fd < 0) {
      if (errno != ENOENT) cannot_write(path);
      if (write_new_file(path, revise(false))) return;
      continue;
    }
    const Fd file(fd, "open");
    // Where the file system has no locks, only an update in the same instant can be lost.
    TEMP_FAILURE_RETRY(flock(fd, LOCK_EX));
    if (is_file_at(fd, path)) return write_atomically(path, revise(true));
  }
}

}  // namespace attncheck::inline runner
