// The libraries' kernels that have a name of their own, such as torch:flash.
#pragma once

#include <span>
#include <string>

namespace attncheck::inline harness {

struct Adapter {
  std::string name;
  std::string summary;
  std::string op;  // empty: the adapter declares it
};

std::span<const Adapter> adapters();

// True also for a misspelt adapter. Any other name, such as flash_attn:flash_attn_func, is a module
// and a function of it.
bool is_meant_as_adapter(const std::string& name);

}  // namespace attncheck::inline harness
