// Works out which axis of each stored tensor is which, and with that the case's sizes.
#pragma once

#include "cli/compare/names.hpp"
#include "fixtures/case.hpp"

namespace attncheck {

// One way to read the shapes.
struct Layout {
  std::string words;                          // that choose it, as in "bthd,lse=bht"
  std::map<std::string, std::string> orders;  // each tensor's axes in the file, absent ones too
  Case c;                                     // with every size
  bool packed = false;                        // the files hold the sequences one after the other
};

// The word as an order of axes, as "bhtd" for "BHSD". Empty if it is none.
std::string as_order(const std::string& word);

// The one layout that fits the shapes, the sizes in `given`, and `asked`, which is the text of
// --layout. Throws UsageError if there is none or more than one.
Layout choose_layout(const NamedTensors& named, const Case& given, const std::string& asked);

// Every usual layout that fits the shapes and the sizes in `given`.
std::vector<Layout> usual_layouts(const NamedTensors& named, const Case& given);

}  // namespace attncheck
