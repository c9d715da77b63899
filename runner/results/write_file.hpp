// Writes a file in one step, so that nobody ever finds half of it. All of these throw UsageError.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace attncheck::inline runner {

void make_folder(const std::filesystem::path& folder);

// A file that is replaced keeps its mode, and a symbolic link keeps pointing to it.
void write_atomically(const std::filesystem::path& path, const std::string& text);

// Returns false, and changes nothing, if the file exists.
[[nodiscard]] bool write_new_file(const std::filesystem::path& path, const std::string& text);

// Replaces the file, or makes it, with the text that `revise` returns. No other process updates the
// file between that call and the write, so `revise` may read it. It may be called more than once.
void update_file(const std::filesystem::path& path,
                 const std::function<std::string(bool exists)>& revise);

}  // namespace attncheck::inline runner
