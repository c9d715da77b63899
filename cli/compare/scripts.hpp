// The Python sources that the build puts into the executable.
#pragma once

#include <map>
#include <string>

namespace attncheck {

// By the file's name, without its extensions.
const std::map<std::string, std::string>& scripts();

}  // namespace attncheck
