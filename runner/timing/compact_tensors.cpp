// Draws the inputs straight into their dtypes.
#include "runner/timing/compact_tensors.hpp"

#include <cmath>
#include <cstring>
#include <numeric>

#include "fixtures/pages.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/storage.hpp"
#include "harness/arena.hpp"

namespace attncheck::inline runner {

RowFinder::RowFinder(const Case& c, const Operand& operand) {
  if (!is_rearranged(c, operand)) return;
  lengths_ = sequence_lengths(c, operand.dimensions[1]);
  if (is_moved(c, operand)) paged_ = paged_rows(c);
  if (paged_ || c.text("varlen") != "packed") return;
  starts_.resize(lengths_.size());
  std::exclusive_scan(lengths_.begin(), lengths_.end(), starts_.begin(), int64_t{0});
}

std::optional<Index> RowFinder::operator()(Index at) const {
  if (!lengths_.empty() && at[1] >= lengths_[at[0]]) return std::nullopt;
  if (paged_) return paged_(at);
  return starts_.empty() ? at : Index{0, starts_[at[0]] + at[1], at[2], at[3]};
}

CompactInputs::CompactInputs(const Case& c, const std::vector<Part>& parts, int threads) {
  const Arrays none;
  for (const Operand* operand : c.operands()) {
    if (!operand->is_input()) continue;
    const Index shape = stored_shape(c, *operand);
    const Placement p{
        .dtype = stored_dtype(c, *operand),
        .shape = shape,
        .strides = {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1}};
    Tensor& tensor = tensors_[operand->name] = {
        p, std::make_unique_for_overwrite<std::byte[]>(p.span() * info(p.dtype).bytes)};
    p.store(stored_rows(c, *operand, none, NAN), tensor.bytes.get(), threads);
    if (operand->role == Role::upstream && c.axes(*operand).starts_with("bt")) {
      zero_unsampled(c, *operand, parts);
    }
  }
}

void CompactInputs::zero_unsampled(const Case& c, const Operand& upstream,
                                   const std::vector<Part>& parts) {
  const auto& [p, bytes] = tensors_.at(upstream.name);
  const int64_t size = info(p.dtype).bytes;
  const RowFinder find(c, upstream);
  for (const Part& part : parts) {
    const int64_t sample = part.c.integer("sample");
    const Index shape = part.c.shape(upstream);
    const Index corner = part.corner(c, upstream);
    for (int64_t token = 0; sample > 1 && token < shape[0] * shape[1]; ++token) {
      const auto at = find({corner[0] + token / shape[1], token % shape[1], corner[2], 0});
      if (!at || is_sampled(token % shape[1], shape[1], sample)) continue;
      std::memset(bytes.get() + flatten(p.shape, *at) * size, 0, shape[2] * shape[3] * size);
      zeroed_ += double(shape[2] * shape[3]) / double(p.span());
    }
  }
  if (const auto queries = double(c.shape(upstream)[1]); c.integer("sample") > 1 && queries > 0)
    zeroed_ = 1 - std::ceil(queries / c.real("sample")) / queries;
}

RowReader CompactInputs::rows(const Operand& operand) const {
  const Tensor& tensor = tensors_.at(operand.name);
  return rows_in(tensor.placement, tensor.bytes.get());
}

}  // namespace attncheck::inline runner
