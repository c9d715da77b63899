// Lets trials of one case share its inputs and its reference.
#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "harness/kernel.hpp"

namespace attncheck::inline properties {

// A value is computed once for as long as anyone holds it. The cache itself holds the newest ones,
// up to `room` bytes. Any number of threads may use it.
class Cache {
 public:
  explicit Cache(double room = 0) : room_(room) {}

  std::shared_ptr<const Arrays> inputs(const Case& c, int threads);
  // `inputs` are the case's own, and what was observed of this kernel.
  std::shared_ptr<const Expectations> expected(const Kernel& kernel, const Case& c,
                                               const Arrays& inputs, int threads);

 private:
  template <class Value, class Make>
  std::shared_ptr<const Value> find(const std::string& key, Make make);
  void keep(std::shared_ptr<void> entry, double bytes);

  const double room_;
  std::mutex mutex_;  // guards the rest
  std::map<std::string, std::weak_ptr<void>> entries_;
  std::deque<std::pair<std::shared_ptr<void>, double>> kept_;
  double kept_bytes_ = 0;
};

}  // namespace attncheck::inline properties
