// What a plugin's file shows of the code that it runs.
#pragma once

#include <string>

namespace attncheck {

// The file in a name such as "my.so" or "my.so:kernel". Empty for any other kind of kernel.
std::string plugin_path(const std::string& kernel);

// Equal for two builds of a plugin with the same code and data. Empty for any other kind of kernel.
std::string build_digest(const std::string& kernel);

// A library or module that the plugin loads, apart from the system's and CUDA's runtime; or empty.
std::string loaded_code(const std::string& path);

}  // namespace attncheck
