// Makes shared files, and keeps the small ones for later calls.
#include "harness/shared_file.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

namespace attncheck::inline harness {
namespace {

constexpr int64_t kSmallest = 1 << 20;   // so that all small calls share files of one size
constexpr int64_t kLargest = 32 << 20;   // a few larger files would use up kKeptBytes
constexpr int64_t kKeptBytes = 1 << 30;  // they stay in memory until the run ends
constexpr int kKeptFiles = 256;          // each takes a descriptor

Fd memory_file(int64_t bytes) {
  Fd file(memfd_create("attncheck-tensors", MFD_CLOEXEC), "memfd_create");
  if (ftruncate(file.get(), bytes) != 0) throw std::bad_alloc();
  return file;
}

class FilePool {
 public:
  // Null when it may keep no more.
  std::shared_ptr<const SharedFile> borrow(int64_t bytes) {
    const auto size = std::max(kSmallest, int64_t(std::bit_ceil(uint64_t(bytes))));
    const std::lock_guard lock(mutex_);
    auto found = idle_.lower_bound(size);
    if ((found == idle_.end() || found->first > size) && files_ < kKeptFiles &&
        bytes_ + size <= kKeptBytes) {
      found = idle_.emplace(size, std::make_unique<SharedFile>(size, true));
      ++files_;
      bytes_ += size;
    }
    if (found == idle_.end()) return nullptr;
    return {idle_.extract(found).mapped().release(), [this](SharedFile* used) {
              const std::lock_guard returning(mutex_);
              // In front of its equals: it is the likeliest to be in a cache.
              idle_.emplace_hint(idle_.lower_bound(used->bytes), used->bytes, used);
            }};
  }

 private:
  std::mutex mutex_;
  std::multimap<int64_t, std::unique_ptr<SharedFile>> idle_;  // by size
  int files_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace

SharedFile::SharedFile(int64_t bytes, bool kept)
    : bytes(bytes), kept(kept), file(memory_file(bytes)), memory(file, bytes) {}

std::shared_ptr<const SharedFile> recycled_file(int64_t bytes) {
  static FilePool pool;
  auto file = bytes <= kLargest ? pool.borrow(bytes) : nullptr;
  return file ? file : std::make_shared<SharedFile>(bytes, false);
}

}  // namespace attncheck::inline harness
