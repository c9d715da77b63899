// Lays out, poisons and inspects the shared memory of one call.
#include "harness/arena.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "fixtures/errors.hpp"
#include "fixtures/pages.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/storage.hpp"
#include "fixtures/text.hpp"

namespace attncheck::inline harness {
namespace {

constexpr int64_t kGuardBytes = 4096;  // one page, so that every tensor starts on a page
constexpr double kHugeValue = 57344;   // in unused slots, beside kHugeFill
// The file of a smaller call has, past the bytes that a worker uses, a copy of the inputs.
// Comparing with that is quicker than decoding them.
constexpr int64_t kLargestCopied = 16 << 20;
// Room in a worker's kept storage for a call that has a mask more, or a wider dtype, than this one.
constexpr int64_t kSpareBytes = 16 << 20;

int64_t round_up(int64_t bytes) { return (bytes + kGuardBytes - 1) / kGuardBytes * kGuardBytes; }

// As NumPy and PyTorch call it.
std::string_view framework_name(DType dtype) {
  const std::string_view aliases = info(dtype).aliases;
  return aliases.empty() ? info(dtype).name : aliases.substr(0, aliases.find(' '));
}

}  // namespace

Arena::Arena(const Call& call, const Kernel& kernel, int threads)
    : call_(call), kernel_(kernel), threads_(threads), line_(call.c.line()) {
  for (const Operand* operand : call.c.operands()) {
    if (operand->role == Role::statistic && !kernel.has_lse) continue;
    if (!operand->updates.empty()) {
      std::ranges::find(slots_, &call.c.operand(operand->updates), &Slot::operand)->result =
          operand;
      continue;
    }
    Slot slot{.operand = operand,
              .result = operand->is_input() ? nullptr : operand,
              .placement = place(call.c, *operand, kernel.layout),
              .start = bytes_ + kGuardBytes};
    if (const Operand* host = call.c.host_of(*operand)) {
      slot.start = std::ranges::find(slots_, host, &Slot::operand)->start;
      slot.view = true;
      slots_.push_back(std::move(slot));
      continue;
    }
    // The worker of a kernel that makes its own outputs copies them here, whatever their dtype.
    if (kernel.allocates && !operand->is_input() &&
        !contains(kernel.given_outputs, operand->name)) {
      slot.placement.dtype = DType::fp32;
    }
    const int64_t size = info(slot.placement.dtype).bytes;
    for (const auto& [begin, end] : slot.placement.extents(4 * kGuardBytes)) {
      slot.extents.push_back({.begin = slot.start + begin * size - kGuardBytes,
                              .end = slot.start + end * size + kGuardBytes});
    }
    const Placement& p = slot.placement;
    slot.solid =
        element_count(p.shape) == p.span() - p.offset && std::ranges::count(p.strides, 0) == 0;
    bytes_ = slot.extents.back().end = round_up(slot.extents.back().end);
    slots_.push_back(std::move(slot));
  }
  // Nothing of another call may show: not in a hole, nor in an array that a Python function kept.
  const bool private_pages = extents() != std::vector{std::array<int64_t, 2>{0, bytes_}} ||
                             (kernel.allocates && kernel.device == "host");
  shared_ = private_pages ? std::make_shared<SharedFile>(bytes_, false)
                          : recycled_file(bytes_ * (bytes_ <= kLargestCopied ? 2 : 1));
  request_ = write_request();
  for (const Slot& slot : slots_) {
    if (slot.view) continue;
    for (const auto& [begin, end] : surroundings(slot)) {
      std::memset(shared_->memory.data() + begin, call.fill, end - begin);
    }
    store(slot);
    if (slot.result != nullptr || shared_->bytes < 2 * bytes_) continue;
    for (const auto& [begin, end] : slot.extents) {
      std::byte* first = shared_->memory.data() + begin;
      std::memcpy(first + bytes_, first, end - begin);
    }
  }
}

// The bytes that hold poison. Those of a tensor with gaps include its elements.
std::vector<Extent> Arena::surroundings(const Slot& slot) {
  if (!slot.solid) return slot.extents;
  const Placement& p = slot.placement;
  const int64_t size = info(p.dtype).bytes;
  return {{.begin = slot.extents[0].begin, .end = slot.start + p.offset * size},
          {.begin = slot.start + p.span() * size, .end = slot.extents[0].end}};
}

void Arena::store(const Slot& slot) const {
  const RowReader blank = [](const Index&, std::span<double> row) {
    std::ranges::fill(row, unwritten());
  };
  slot.placement.store(slot.operand->is_input() ? rows(slot) : blank, storage(slot), threads_);
}

RowReader Arena::rows(const Slot& slot) const {
  if (call_.stored) return call_.stored(*slot.operand);
  return stored_rows(call_.c, *slot.operand, *call_.inputs,
                     call_.fill == kNanFill ? NAN : kHugeValue);
}

// The ranges of bytes in use, with neighbours joined.
std::vector<std::array<int64_t, 2>> Arena::extents() const {
  std::vector<std::array<int64_t, 2>> joined;
  for (const Slot& slot : slots_) {
    for (const auto& [begin, end] : slot.extents) {
      if (joined.empty() || joined.back()[1] < begin) joined.push_back({begin, end});
      joined.back()[1] = end;
    }
  }
  return joined;
}

std::string Arena::write_request() const {
  const Case& c = call_.c;
  nlohmann::json request{{"case", line_},
                         {"dtype", framework_name(parse_dtype(c.text("dtype")))},
                         {"kept", shared_->kept ? shared_->bytes : 0},
                         {"extents", extents()},
                         {"bytes", bytes_},
                         {"fill", call_.fill},
                         {"schedule", call_.schedule},
                         {"contend", call_.contend},
                         {"sanitized", call_.sanitized},
                         {"dry", call_.dry},
                         {"graph", call_.graph},
                         {"same_storage", c.text("storage") == "same" ? bytes_ + kSpareBytes : 0},
                         {"backward", c.has_backward()}};
  if (c.keys.contains("config")) request["config"] = c.keys.at("config");
  const auto broken =
      std::ranges::find_if(kernel_.expressible, [&](auto& x) { return !x.holds(c); });
  if (broken != kernel_.expressible.end()) request["inexpressible"] = broken->text();
  for (const auto& option : c.signature->options) {
    request["options"][option.name] = {{"text", c.text(option.name)},
                                       {"number", kernel_.op->number(c, option)}};
  }
  auto sizes = names_of(c.signature->dimensions);
  sizes.emplace_back("seed");
  for (const auto& key : sizes) {
    request["options"][key] = {{"text", c.text(key)}, {"number", c.real(key)}};
  }
  for (const Slot& slot : slots_) {
    Placement p = slot.placement;
    if (is_paged(c, *slot.operand)) {  // the kernel is shown the spare pages too
      p.shape[0] += spare_pages(c);
      p.offset -= spare_pages(c) * p.strides[0];
    }
    const std::string axes = c.axes(*slot.operand);
    nlohmann::json tensor{
        {"name", slot.operand->name},
        {"input", slot.operand->is_input()},
        {"of", slot.operand->of},
        {"dtype", info(p.dtype == DType::uint8 ? c.dtype(*slot.operand) : p.dtype).name},
        {"stored_as", framework_name(p.dtype)},
        {"ragged", ragged_of(*c.signature, *slot.operand) != nullptr},
        {"start", slot.start},
        {"offset", p.offset},
        {"span", p.span()}};
    const std::string order = stored_order(c, *slot.operand, kernel_.layout);
    for (const char letter : order) {
      const size_t axis = axes.find(letter);
      tensor["shape"].push_back(p.shape[axis]);
      tensor["strides"].push_back(p.strides[axis]);
    }
    tensor["axes"] = order;
    request["tensors"].push_back(std::move(tensor));
  }
  return request.dump();
}

// Of a cache that is appended to, every row but the new ones must keep its bits.
void Arena::check_input(const Slot& slot, std::vector<Finding>& findings) const {
  RowReader kept = rows(slot);
  if (slot.result != nullptr) {
    kept = [before = kept, now = rows_in(slot.placement, storage(slot)),
            is_new = appended_rows(call_.c, *slot.operand)](
               const Index& at, std::span<double> row) { (is_new(at) ? now : before)(at, row); };
  }
  if (const auto change = slot.placement.first_change(kept, storage(slot), threads_)) {
    findings.push_back(changed_input(slot.operand->name, call_.c.axes(*slot.operand),
                                     slot.placement.shape, *change, slot.result != nullptr));
  }
}

// Once the tensor's own elements are poison again, any other byte is a stray write.
void Arena::check_surroundings(const Slot& slot, std::vector<Finding>& findings) const {
  const Placement& p = slot.placement;
  const int64_t size = info(p.dtype).bytes;
  if (!slot.solid) p.wipe(call_.fill, storage(slot));
  for (const auto& [begin, end] : surroundings(slot)) {
    const std::byte* first = shared_->memory.data() + begin;
    const std::byte poison{call_.fill};
    // Bytes that each equal the next are all alike.
    if (begin == end || (*first == poison && std::memcmp(first, first + 1, end - begin - 1) == 0)) {
      continue;
    }
    const std::byte* stray =
        std::find_if(first, first + (end - begin), [&](std::byte b) { return b != poison; });
    const int64_t at = stray - storage(slot) - p.offset * size;
    const int64_t past = at - (p.span() - p.offset) * size;
    const std::string place = at < 0 ? fmt::format("{} bytes before its start", -at)
                              : past >= 0
                                  ? fmt::format("{} bytes past its end", past)
                                  : fmt::format("in a gap between its elements, at byte {}", at);
    findings.push_back({.symptom = Symptom::stray_write,
                        .tensor = slot.operand->name,
                        .message = "a write outside the tensor, " + place});
    return;
  }
}

Outputs Arena::collect(std::vector<Finding>& findings) {
  Outputs outputs{.lse_empty = kernel_.lse_empty};
  for (const Slot& slot : slots_) {
    if (slot.result == nullptr) continue;
    const Operand& operand = *slot.result;
    Array& array = outputs.values[operand.name] =
        from_stored(call_.c, *slot.operand, slot.placement.load(storage(slot), threads_));
    outputs.dtypes[operand.name] = call_.c.dtype(operand);
    if (operand.role == Role::statistic) {
      for (double& x : array.values) x = std::isnan(x) ? x : x * kernel_.lse_to_natural;
    }
  }
  inspect(findings);
  return outputs;
}

RowReader Arena::output(const Operand& operand) const {
  const Slot& slot = *std::ranges::find(slots_, &operand, &Slot::result);
  return rows_in(slot.placement, storage(slot));
}

void Arena::inspect(std::vector<Finding>& findings) {
  const auto equals_its_copy = [&](const Extent& x) {
    const std::byte* first = shared_->memory.data() + x.begin;
    return std::memcmp(first + bytes_, first, x.end - x.begin) == 0;
  };
  for (const Slot& slot : slots_) {
    if (slot.view) continue;
    const bool copied = slot.result == nullptr && shared_->bytes >= 2 * bytes_;
    if (copied && std::ranges::all_of(slot.extents, equals_its_copy)) continue;
    const bool appended = slot.operand->cache && call_.c.meets({"append"});
    if (slot.result == nullptr || appended) check_input(slot, findings);
    check_surroundings(slot, findings);
  }
}

void Arena::reset() {
  for (const Slot& slot : slots_) {
    if (!slot.view && (!slot.solid || slot.result != nullptr)) store(slot);
  }
}

RowReader rows_in(const Placement& p, const std::byte* storage) {
  return [p, storage](const Index& at, std::span<double> row) {
    const int64_t start = std::inner_product(at.begin(), at.end(), p.strides.begin(), p.offset);
    decode(p.dtype, storage + start * info(p.dtype).bytes, std::ssize(row), p.strides[3],
           row.data());
  };
}

Finding changed_input(const std::string& name, const std::string& axes, const Index& shape,
                      const Mismatch& change, bool appended) {
  return {.symptom = Symptom::input_changed,
          .tensor = name,
          .message =
              fmt::format("this input changed{}, first at {}: from {:.7g} to {:.7g}",
                          appended ? " outside its new tokens" : "",
                          describe_element(axes, shape, change.element), change.from, change.to)};
}

double memory_needed(const Case& c) {
  double bytes = 0;
  for (const Operand* operand : c.operands()) {
    const Placement p = place(c, *operand);
    const bool held = !operand->is_input() || is_held(c, *operand);
    const double elements = held ? double(element_count(c.shape(*operand))) : 0;
    // An input is held in fp64 twice, and three times more while the reference works on its head;
    // an output has a value, a σ, a systematic term, a guess and what the kernel gave.
    const double heads = std::max<double>(1, double(p.shape[0] * p.shape[2]) / 32);
    bytes += elements * 8 * (operand->is_input() ? 2 + 3 / heads : 5);
    // Each run of elements in a sparse tensor has guard bands of its own.
    double pieces = 1;
    for (int axis = 0; axis < 4; ++axis)
      pieces *= p.strides[axis] > 8 * kGuardBytes ? p.shape[axis] : 1;
    const double dense = double(p.span() - p.offset) * info(p.dtype).bytes;
    double piece = 1;
    for (int axis = 0; axis < 4; ++axis) {
      piece += p.strides[axis] > 8 * kGuardBytes ? 0 : double(p.strides[axis] * p.shape[axis]);
    }
    bytes += std::min(dense, pieces * (4 * piece + 3 * kGuardBytes));
  }
  if (const Operand* observed = observed_operand(c)) {
    const Index shape = c.shape(*observed);
    bytes += 16 * double(shape[0] * shape[1] * shape[2]) * double(shape[3]);
  }
  return bytes;
}

double memory_available() {
  const double physical = double(sysconf(_SC_PHYS_PAGES)) * double(sysconf(_SC_PAGESIZE));
  double limit = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> limit ? std::min(physical, limit) : physical;
}

}  // namespace attncheck::inline harness
