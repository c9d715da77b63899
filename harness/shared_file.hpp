// The files in memory that hold the tensors of calls.
#pragma once

#include <memory>

#include "harness/channel.hpp"

namespace attncheck::inline harness {

struct SharedFile {
  // Throws std::bad_alloc.
  SharedFile(int64_t bytes, bool kept);

  const int64_t bytes;
  const bool kept;  // it serves call after call until the process ends, so it may stay mapped
  const Fd file;
  const Mapping memory;
};

// Of at least that size, with whatever an earlier call left in it. The first touch of a new page
// costs more than all else that a small call does with it.
std::shared_ptr<const SharedFile> recycled_file(int64_t bytes);

}  // namespace attncheck::inline harness
