// Memory between two guard pages, for fibre stacks and shared memory.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>

namespace attncheck::host {

class Mapping {
 public:
  static constexpr size_t kGuardBytes = 64 * 1024;  // A whole number of pages on every system.

  // `bytes` is a multiple of kGuardBytes.
  explicit Mapping(size_t bytes)
      : bytes_(bytes),
        base_(mmap(nullptr, mapped_bytes(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (base_ == MAP_FAILED) throw std::bad_alloc();
    if (mprotect(begin(), bytes_, PROT_READ | PROT_WRITE) != 0) {
      munmap(base_, mapped_bytes());
      throw std::bad_alloc();
    }
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(base_, mapped_bytes()); }

  std::byte* begin() const { return static_cast<std::byte*>(base_) + kGuardBytes; }
  std::byte* end() const { return begin() + bytes_; }

 private:
  size_t mapped_bytes() const { return bytes_ + 2 * kGuardBytes; }

  size_t bytes_;
  void* base_;
};

}  // namespace attncheck::host
