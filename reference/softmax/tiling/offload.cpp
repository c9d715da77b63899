// Copies slices to the GPU, sends their tiles in batches that fit, and brings the results back.
#include "reference/softmax/tiling/offload.hpp"

#include "reference/softmax/gpu/batch.hpp"

namespace attncheck::softmax {
namespace {

struct NoRoom {};

// Hands out the GPU's memory from its start. A copy of it gives the same places again.
class Room {
 public:
  explicit Room(Gpu& gpu) : gpu_(&gpu), memory_(gpu.memory()) {}

  [[nodiscard]] bool is_overfull() const { return used_ > memory_.size(); }

  // Null once it is overfull.
  template <class T>
  void take(T*& place, int64_t count) {
    constexpr size_t kAlignment = 256;
    const size_t start = gpu::parts_of(int64_t(used_), kAlignment) * kAlignment;
    used_ = start + count * sizeof(T);
    place = is_overfull() ? nullptr : reinterpret_cast<T*>(memory_.data() + start);
  }
  void take(gpu::Planes& x, int64_t count) {
    for (double** plane : {&x.value, &x.variance, &x.systematic}) take(*plane, count);
  }

  // Null for nothing.
  template <class T>
  const T* upload(const T* values, int64_t count) {
    if (count == 0) return nullptr;
    T* place = nullptr;
    take(place, count);
    if (is_overfull()) throw NoRoom{};
    gpu_->copy(place, values, count * sizeof(T));
    return place;
  }
  template <class T>
  const T* upload(const std::vector<T>& values) {
    return upload(values.data(), std::ssize(values));
  }

  // A matrix of entry(query, key), which is made only if it fits.
  template <class T, class Entry>
  const T* upload_pairs(const Slice& slice, Entry entry) {
    const int64_t keys = slice.k.value.rows();
    if (slice.queries.size() * keys * sizeof(T) > memory_.size()) throw NoRoom{};
    std::vector<T> matrix;
    matrix.reserve(slice.queries.size() * keys);
    for (const Query& query : slice.queries) {
      for (int64_t key = 0; key < keys; ++key) matrix.push_back(entry(query, key));
    }
    return upload(matrix);
  }

 private:
  Gpu* gpu_;
  std::span<std::byte> memory_;
  size_t used_ = 0;
};

gpu::Factor upload_factor(Room& room, const InputMatrix& x) {
  const Grid& value = x.value;
  return {x,
          room.upload(reinterpret_cast<const double*>(value[0]), value.rows() * value.stride()),
          value.stride(),
          value.columns(),
          room.upload(x.norm2),
          room.upload(x.copies)};
}

// Its rows lie as far apart as a Grid's, so that it comes back in one copy.
gpu::Output take_output(Room& room, int64_t rows, int64_t width) {
  gpu::Output output{.stride = Grid(0, width).stride()};
  room.take(output.elements, rows * output.stride);
  room.take(output.rows, rows);
  return output;
}

gpu::Head upload_head(Room& room, const Slice& slice, bool wants_keys) {
  const int64_t rows = slice.q.value.rows();
  const int64_t keys = slice.k.value.rows();
  std::vector<gpu::QueryOptions> queries;
  queries.reserve(rows);
  for (const Query& x : slice.queries) {
    queries.push_back({{x.begin, x.end}, double(x.position), x.slope, x.sink, x.d_lse});
  }
  gpu::Head head{.q = upload_factor(room, slice.q),
                 .k = upload_factor(room, slice.k),
                 .v = upload_factor(room, slice.v),
                 .d_o = upload_factor(room, slice.d_o),
                 .per_head = slice.per_head,
                 .keys = keys,
                 .queries = room.upload(queries)};
  const Query& any = slice.queries[0];
  if (any.bias != nullptr) {
    head.bias =
        room.upload_pairs<double>(slice, [](const Query& x, int64_t key) { return x.bias[key]; });
  }
  if (!any.mask.empty() || any.keep != nullptr) {
    head.flags = room.upload_pairs<uint8_t>(slice, [](const Query& x, int64_t key) {
      return (x.mask.empty() || x.mask[key] ? 0 : gpu::kHidden) |
             (x.keep == nullptr || x.keep[key] == 1 ? 0 : gpu::kDropped);
    });
  }
  room.take(head.states, rows);
  head.o = take_output(room, rows, head.v.width);
  head.lse = take_output(room, rows, 1);
  if (!slice.d_o.value) return head;
  room.take(head.dsinks, rows);
  head.dq = take_output(room, rows, head.q.width);
  if (!wants_keys) return head;
  head.dk = take_output(room, keys, head.k.width);
  head.dv = take_output(room, keys, head.v.width);
  return head;
}

gpu::Rules rules_of(const Slice& slice) {
  const Settings& settings = slice.settings;
  const Format weights = slice.weight_format();
  return {.numerics = slice.numerics,
          .scale = settings.scale,
          .softcap = settings.softcap,
          .fixed_shift = slice.has_fixed_shift() ? settings.fixed_shift : -kInfinity,
          .bias_variance = slice.bias_variance,
          .sink_variance = slice.sink_variance,
          .truncation = slice.truncation(),
          .drops = settings.dropout > 0,
          .backward = bool(slice.d_o.value),
          .drop = slice.dropout(),
          .weights = weights,
          .score_gradients = score_gradient_format(weights, settings.scale, settings.dropout),
          .stored = slice.stored};
}

// Gathers tiles, and starts them as a batch whenever the memory that is left is full.
class Batches {
 public:
  // All slices of a case have the same roundings, so that any of them can stand for the others.
  Batches(Gpu& gpu, const Room& room, const Slice& any, bool along_query)
      : gpu_(gpu),
        room_(room),
        any_(any),
        empty_{.rules = rules_of(any), .along_query = along_query} {
    empty_.width = std::max(any.k.value.columns(), any.v.value.columns());
  }

  void add(gpu::Tile tile) {
    if (!tiles_.empty()) tile.before = tiles_.back().after();
    if (!fits(tile)) {
      start();
      tile.before = {};
      if (!fits(tile)) throw NoRoom{};
    }
    tiles_.push_back(tile);
  }

  void start() {
    if (tiles_.empty()) return;
    Room room = room_;
    gpu::Batch batch = lay_out(room, tiles_.back().after());
    batch.tiles = room.upload(tiles_);
    batch.tile_count = std::ssize(tiles_);
    for (const gpu::Tile& tile : tiles_) {
      batch.most_lines = std::max(batch.most_lines, tile.lines);
      batch.most_columns = std::max(batch.most_columns, tile.columns());
      batch.most_ranges = std::max(batch.most_ranges, tile.ranges);
    }
    gpu_.start(batch);
    tiles_.clear();
  }

 private:
  [[nodiscard]] bool fits(const gpu::Tile& last) const {
    // Twice the number of a bin must fit into 31 bits. Weights in fp32 spread over all the bins, so
    // that the time to count their ties grows with the square of the length.
    const int64_t most_columns = empty_.rules.weights.digits > kFp16.digits ? 1 << 14 : 1 << 25;
    Room room = room_;
    lay_out(room, last.after());
    gpu::Tile* tiles = nullptr;
    room.take(tiles, std::ssize(tiles_) + 1);
    return !room.is_overfull() && last.columns() <= most_columns;
  }

  gpu::Batch lay_out(Room& room, const gpu::Extent& extent) const {
    gpu::Batch batch = empty_;
    const Numerics& numerics = any_.numerics;
    const auto take_pairs = [&](gpu::DotPlanes& dots, gpu::Terms& terms, const InputMatrix& a,
                                const InputMatrix& b) {
      room.take(dots.value, extent.pairs);
      if (OperandErrors(a, b, 1, numerics).any()) room.take(dots.energy, extent.pairs);
      if (numerics.fp8_tile_sums) {
        room.take(dots.exact_energy, extent.pairs);
        room.take(dots.steps, extent.pairs);
      }
      room.take(terms, extent.pairs);
      room.take(terms.ties, extent.pairs);
    };
    const auto take_stretches = [&](double*& plane, bool needed) {
      if (needed) room.take(plane, extent.stretches * batch.width);
    };
    take_pairs(batch.s, batch.p, any_.q, any_.k);
    if (batch.rules.backward) take_pairs(batch.dp, batch.ds, any_.d_o, any_.v);
    room.take(batch.parts.value, extent.chunks * batch.width);
    take_stretches(batch.parts.variance, true);
    take_stretches(batch.parts.systematic, true);
    const SumRoundings roundings(numerics, Partials::anywhere, any_.v, 0, 1);
    take_stretches(batch.parts.term_energy, roundings.needs_term_energy());
    take_stretches(batch.parts.size, roundings.needs_size());
    take_stretches(batch.parts.seen_size, numerics.fp16_value_sums);
    take_stretches(batch.mean_key, batch.rules.backward);
    room.take(batch.channel_ties, extent.lines * batch.width);
    room.take(batch.notes, extent.lines);
    return batch;
  }

  Gpu& gpu_;
  Room room_;
  const Slice& any_;
  gpu::Batch empty_;
  std::vector<gpu::Tile> tiles_;
};

template <class T>
std::vector<T> download(Gpu& gpu, const T* place, int64_t count) {
  std::vector<T> values(count);
  gpu.copy(values.data(), place, count * sizeof(T));
  return values;
}

std::vector<gpu::RowFacts> download_sums(Gpu& gpu, const gpu::Output& output, int64_t rows,
                                         int64_t width, Sums& sums) {
  sums = {Lines(rows, width)};
  const size_t bytes = rows * output.stride * sizeof(double);
  gpu.copy(sums.value[0], output.elements.value, bytes);
  gpu.copy(sums.variance[0], output.elements.variance, bytes);
  gpu.copy(sums.systematic[0], output.elements.systematic, bytes);
  auto facts = download(gpu, output.rows, rows);
  for (const gpu::RowFacts& row : facts) {
    sums.coherence.push_back(row.coherence);
    sums.overflows |= row.overflows;
  }
  return facts;
}

WholeSlice download_head(Gpu& gpu, const gpu::Head& head, Slice& slice, bool wants_keys) {
  const int64_t rows = slice.q.value.rows();
  WholeSlice x{};
  x.queries.delta_overflows = std::ranges::any_of(
      download_sums(gpu, head.o, rows, head.v.width, x.queries.o), &gpu::RowFacts::delta_overflows);
  download_sums(gpu, head.lse, rows, 1, x.queries.lse);
  if (!slice.d_o.value) return x;
  download_sums(gpu, head.dq, rows, head.q.width, x.queries.dq);
  x.queries.dsinks = download(gpu, head.dsinks, rows);
  if (!wants_keys) return x;
  slice.states = download(gpu, head.states, rows);
  download_sums(gpu, head.dk, head.keys, head.k.width, x.keys.dk);
  download_sums(gpu, head.dv, head.keys, head.v.width, x.keys.dv);
  return x;
}

}  // namespace

bool suits_gpu(const Settings& settings, const Numerics& numerics, int64_t slices, int64_t pairs) {
  const Gpu* gpu = numerics.gpu;
  return gpu != nullptr && numerics.bounds && settings.step == nullptr && !numerics.q8_query &&
         double(pairs) >= gpu->least_pairs_of_head &&
         double(slices) * double(pairs) >= gpu->least_pairs;
}

std::vector<WholeSlice> offload(Gpu& gpu, std::span<Slice* const> slices, bool wants_keys) try {
  const std::lock_guard lock(gpu.turn);
  Room room(gpu);
  std::vector<gpu::Head> heads;
  for (const Slice* slice : slices) heads.push_back(upload_head(room, *slice, wants_keys));
  const gpu::Head* on_gpu = room.upload(heads);

  Batches of_queries(gpu, room, *slices[0], true);
  for (size_t i = 0; i < slices.size(); ++i) {
    for (const Range rows : query_tiles(*slices[i])) {
      const Range keys = keys_seen_by(*slices[i], rows);
      of_queries.add({on_gpu + i, rows.begin, rows.size(), keys.begin, keys.size(), 1});
    }
  }
  of_queries.start();
  Batches of_keys(gpu, room, *slices[0], false);
  for (size_t i = 0; i < slices.size() && wants_keys; ++i) {
    for (const Range keys : key_tiles(*slices[i])) {
      const std::vector<Range> rows = queries_that_see(*slices[i], keys);
      of_keys.add(
          {on_gpu + i, keys.begin, keys.size(), rows[0].begin, rows[0].size(), std::ssize(rows)});
    }
  }
  of_keys.start();

  std::vector<WholeSlice> found;
  found.reserve(slices.size());
  for (size_t i = 0; i < slices.size(); ++i) {
    found.push_back(download_head(gpu, heads[i], *slices[i], wants_keys));
  }
  return found;
} catch (const NoRoom&) {
  return {};
}

}  // namespace attncheck::softmax
