// The libraries' names for tensors and options. The build copies python/attncheck/spellings.json,
// so a name means the same in a file as in a function's parameters.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace attncheck {

using Spellings = std::map<std::string, std::vector<std::string>>;

struct LibrarySpellings {
  Spellings aliases;  // for each of our names, the others, in lower case
  Spellings tuples;   // for a name such as window_size, the options that it holds
  std::map<std::string, std::string> true_means;  // for is_causal, the choice that True stands for
};

const LibrarySpellings& library_spellings();

}  // namespace attncheck
