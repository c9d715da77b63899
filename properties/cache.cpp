// Lets trials of one case share its inputs and its reference.
#include "properties/cache.hpp"

#include <cmath>

#include "fixtures/inputs.hpp"
#include "properties/judge/reference_device.hpp"

namespace attncheck::inline properties {
namespace {

constexpr double kLeastBytes = 1 << 18;  // that a kept entry counts for, which limits their number

template <class Value>
struct Entry {
  std::mutex mutex;
  std::unique_ptr<Value> value;
};

double bytes_of(const Array& x) { return 8 * double(x.size()); }

double bytes_of(const Expected& x) {
  return bytes_of(x.value) + bytes_of(x.sigma) + bytes_of(x.systematic) + bytes_of(x.guess) +
         4 * double(x.coherence.size());
}

std::string key_of(const Case& c) {
  std::string key = c.signature->name;
  for (const auto& [name, value] : c.keys) key.append(" ").append(name).append("=").append(value);
  return key;
}

}  // namespace

template <class Value, class Make>
std::shared_ptr<const Value> Cache::find(const std::string& key, Make make) {
  std::shared_ptr<Entry<Value>> entry;
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(entries_, [](const auto& x) { return x.second.expired(); });
    std::weak_ptr<void>& known = entries_[key];
    entry = std::static_pointer_cast<Entry<Value>>(known.lock());
    if (!entry) known = entry = std::make_shared<Entry<Value>>();
  }
  const std::lock_guard lock(entry->mutex);
  if (entry->value) return {entry, entry->value.get()};
  entry->value = std::make_unique<Value>(make());
  double bytes = kLeastBytes + double(key.size());
  for (const auto& [name, tensor] : *entry->value) bytes += bytes_of(tensor);
  keep(entry, bytes);
  return {entry, entry->value.get()};
}

void Cache::keep(std::shared_ptr<void> entry, double bytes) {
  if (bytes > room_ / 4) return;  // it would push out too many others
  const std::lock_guard lock(mutex_);
  kept_.emplace_back(std::move(entry), bytes);
  for (kept_bytes_ += bytes; kept_bytes_ > room_; kept_.pop_front()) {
    kept_bytes_ -= kept_.front().second;
  }
}

std::shared_ptr<const Arrays> Cache::inputs(const Case& c, int threads) {
  return find<Arrays>(key_of(c), [&] { return make_inputs(c, threads); });
}

std::shared_ptr<const Expectations> Cache::expected(const Kernel& kernel, const Case& c,
                                                    const Arrays& inputs, int threads) {
  // For one case, the roundings fix the rest of the numerics.
  const Numerics numerics = numerics_for(c, kernel.profile);
  std::string key = key_of(c) + "\n";
  for (const NamedRounding& rounding : named_roundings())
    key += numerics.*rounding.flag ? '1' : '0';
  if (const Operand* observed = observed_operand(c)) {
    for (const double x : inputs.at(observed->name).values) {
      key += std::isnan(x) ? '?' : x == 0 ? '0' : '1';
    }
  }
  return find<Expectations>(key, [&] {
    return ReferenceDevice::chosen().evaluate(*kernel.op, c, inputs, numerics, threads);
  });
}

}  // namespace attncheck::inline properties
