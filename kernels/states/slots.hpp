// Reads which slots of a pool of states each sequence of a call uses.
#pragma once

#include "kernels/recurrent/call.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace states {

struct SlotTable {
  View indices;   // int32: [sequence], or [sequence, token]
  View accepted;  // int32, with drafts
  int padding;    // the index that marks a padding sequence

  ATTNCHECK_DEVICE bool has_drafts() const { return accepted.present(); }

  ATTNCHECK_DEVICE int64_t slot(int64_t sequence, int64_t token) const {
    return *indices.address<int32_t>({sequence, token});
  }

  // The last token of the previous call that counts.
  ATTNCHECK_DEVICE int last_accepted(int64_t sequence) const {
    return has_drafts() ? *accepted.address<int32_t>({sequence}) - 1 : 0;
  }
};

inline SlotTable read_slots(const attncheck_call* call) {
  const bool zero_pads = std::strcmp(attncheck_find_option(call, "pad_slot")->text, "0") == 0;
  return {.indices = find_view(call, "state_indices"),
          .accepted = find_view(call, "num_accepted_tokens"),
          .padding = zero_pads ? 0 : -1};
}

}  // namespace states
}  // namespace attncheck::inline ATTNCHECK_TARGET
