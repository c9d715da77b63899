// The runs that a folder keeps in earlier/1, earlier/2 and so on, once another has taken their
// place.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace attncheck {

inline constexpr const char* kEarlierFolder = "earlier";

// Makes earlier/N with the first number that is free.
std::filesystem::path new_earlier_folder(const std::filesystem::path& folder);
std::vector<std::filesystem::path> earlier_folders(const std::filesystem::path& folder);

// Moves a run's results. Its reports stay, since CI collects every junit.xml below a folder.
void move_run(const std::filesystem::path& from, const std::filesystem::path& to);
// Deletes a run's files, unless the user has changed one, and then removes its folder if empty.
void delete_run(const std::filesystem::path& kept);
// Removes the folder if it is empty, and then likewise the one above it.
void remove_empty(const std::filesystem::path& kept);

// Whether a run of the one command line makes a run of the other needless.
bool is_same_command(const std::string& a, const std::string& b);

}  // namespace attncheck
