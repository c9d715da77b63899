// The way from whole tensors to slices and tiles, and how those are shared among threads.
#include "reference/softmax/tiling/evaluation.hpp"

#include <random>
#include <utility>

#include "fixtures/parallel.hpp"
#include "fixtures/sequences.hpp"
#include "reference/softmax/tiling/offload.hpp"
#include "reference/softmax/tiling/operand_step.hpp"
#include "reference/softmax/tiling/results.hpp"

namespace attncheck {
namespace softmax {
namespace {

// Slices are prepared in waves of about this many elements, and their tiles are taken in order, so
// that threads share what is in the cache.
constexpr int64_t kWaveElements = int64_t{1} << 24;
// A slice with fewer pairs is not worth sharing, as long as there are slices for all threads.
constexpr int64_t kFewPairs = int64_t{1} << 19;

bool makes_scores(const std::string& name) { return name == "q" || name == "k"; }

// What multiplies each row of Q, K or V: a number, and a tensor for each head or each block.
struct Descale {
  double number = 1;
  const Array* by_head = nullptr;   // [b, hkv]
  const Array* by_block = nullptr;  // [b, blocks, heads]
  int64_t block = 1;

  [[nodiscard]] bool is_one() const {
    return number == 1 && by_head == nullptr && by_block == nullptr;
  }
  [[nodiscard]] double of(const Index& row, int64_t kv_head) const {
    if (by_block != nullptr) return (*by_block)[{row[0], row[1] / block, row[2], 0}];
    return by_head != nullptr ? (*by_head)[{row[0], kv_head}] : number;
  }
};

struct Part {
  Place place;
  Slice slice;
  size_t after = 0;  // the jobs that its next ones wait for
};

class Evaluation {
 public:
  Evaluation(const Case& c, const Settings& settings, const Arrays& inputs,
             const Numerics& numerics, int threads)
      : inputs_(inputs),
        settings_(settings),
        numerics_(numerics),
        pairs_(c, settings, inputs),
        results_(c, pairs_, numerics.bounds, threads),
        queries_(c.integer("tq")),
        sample_(c.integer("sample")),
        kv_heads_(c.integer("hkv")),
        group_(c.integer("hq") / kv_heads_),
        latent_(c.meets({"mla"})),
        slices_of_head_(pairs_.gathers() ? (queries_ + sample_ - 1) / sample_ : 1),
        most_keys_(pairs_.gathers() ? c.integer("topk") * c.integer("index_block")
                                    : c.integer("tk")),
        random_(c.integer("seed") + 1) {
    for (const Operand* operand : c.operands()) {
      formats_[operand->name] = info(c.dtype(*operand)).format;
    }
    for (const auto& [name, number] : std::map<std::string, double>{{"q", settings.q_scale},
                                                                    {"k", settings.k_scale},
                                                                    {"v", settings.v_scale},
                                                                    {"do", 1}}) {
      Descale& descale = descales_[name] = {.number = number};
      if (formats_.contains(name + "_descale")) descale.by_head = &inputs.at(name + "_descale");
      if (!formats_.contains(name + "_block_descale")) continue;
      descale.by_block = &inputs.at(name + "_block_descale");
      descale.block = c.integer("descale_block");
    }
  }

  Expectations run(int threads) && {
    const int64_t slices = std::ssize(pairs_.queries) * kv_heads_ * slices_of_head_;
    const int64_t rows = group_ * (pairs_.gathers() ? 1 : (queries_ + sample_ - 1) / sample_);
    on_gpu_ =
        suits_gpu(settings_, numerics_, slices, rows * most_keys_) && !formats_.contains("dbias");
    const bool many_small = rows * most_keys_ < kFewPairs && slices >= 2 * int64_t{threads};
    if (!on_gpu_ && (threads == 1 || (many_small && !results_.shares_bias()))) {
      parallel_for(slices, threads, [&](int64_t i) { evaluate({i, i + 1}, 1); });
    } else {
      const int64_t elements =
          (rows + most_keys_ + 64) * (inputs_.at("k").shape[3] + inputs_.at("v").shape[3] + 64);
      const int64_t wave = std::max<int64_t>(kWaveElements / elements, 1);
      for (int64_t i = 0; i < slices; i += wave) evaluate({i, std::min(i + wave, slices)}, threads);
    }
    Expectations all = std::move(results_).finish();
    for (auto& [name, expected] : all) expected.from_gpu = used_gpu_;
    return all;
  }

 private:
  // Room for a factor. Were each thread to allocate its own, malloc would keep a copy for each.
  [[nodiscard]] InputMatrix reserve(const std::string& name, int64_t rows) const {
    if (!formats_.contains(name)) return {};
    const int64_t width = inputs_.at(name).shape[3];
    InputMatrix factor;
    factor.value = Grid(rows, width);
    // An OperandStep takes the sums of dQ and dK apart again, and needs all their digits.
    const bool rough =
        !makes_scores(name) || (formats_.contains("do") && settings_.step == nullptr);
    if (!numerics_.bounds || !rough || on_gpu_) return factor;
    factor.rough[Form::size] = FloatGrid(rows, width);
    factor.rough[Form::squared_size] = FloatGrid(rows, width);
    if (name == "k") factor.rough[Form::value] = FloatGrid(rows, width);
    return factor;
  }

  void fill(InputMatrix& factor, const std::string& name, const Place& place, bool by_query) const {
    Grid& rows = factor.value;
    if (!rows) return;
    const Array& input = inputs_.at(latent_ && name == "v" ? "k" : name);
    const Descale& descale = descales_.at(name);
    for (int64_t row = 0; row < rows.rows(); ++row) {
      rows[row][rows.packs() - 1] = Pack{};
      const Index at = place.locate(row, by_query);
      rows.row(row) =
          descale.of(at, place.kv_head) * Eigen::ArrayXd::Map(&input[at], rows.columns());
    }
    const bool scores = makes_scores(name);
    const OperandStep* step = scores ? settings_.step : nullptr;
    const double rotated = scores ? settings_.rotation_variance : 0;
    describe(factor, descale.is_one() ? formats_.at(name) : kFp32, numerics_, scores,
             step != nullptr ? step->element_variance() : rotated);
    if (scores && numerics_.int8_scores) {
      const int64_t heads = by_query ? group_ : 1;
      describe_int8(factor, input, place.b, (by_query ? pairs_.queries : pairs_.keys)[place.b],
                    {place.kv_head * heads, (place.kv_head + 1) * heads}, !by_query,
                    numerics_.work);
    }
    fill_rough_forms(factor);
    if (step != nullptr) factor.shared_errors = step->shared_errors(factor);
  }

  [[nodiscard]] double cast_variance(const std::string& name) const {
    const bool cast = numerics_.cast_operands && formats_.contains(name) &&
                      formats_.at(name).digits > numerics_.work.digits;
    return cast ? variance_of(numerics_.work) : 0;
  }

  // Of a sequence, every query that is checked. Where keys are gathered, one of them, with the keys
  // of its list that its window reaches.
  [[nodiscard]] Place place_of(int64_t index) const {
    const int64_t head = index / slices_of_head_;
    Place place{.b = head / kv_heads_, .kv_head = head % kv_heads_, .group = group_};
    if (!pairs_.gathers()) {
      for (int64_t i = 0; i < pairs_.queries[place.b]; ++i) {
        if (is_sampled(i, queries_, sample_)) place.tokens.push_back(i);
      }
    } else if (const int64_t token = queries_ - 1 - index % slices_of_head_ * sample_;
               token < pairs_.queries[place.b]) {
      const Query query = pairs_.query(place.b, token, place.kv_head * group_);
      place.tokens = {token};
      place.keys = pairs_.listed(place.b, token, place.kv_head);
      std::erase_if(place.keys, [&](int64_t key) { return !query.sees(key); });
    }
    return place;
  }

  // Its factors and queries are still to be filled in.
  [[nodiscard]] Part outline(int64_t index) const {
    Place place = place_of(index);
    const int64_t per_head = std::ssize(place.tokens);
    const int64_t keys = pairs_.gathers() ? std::ssize(place.keys) : pairs_.keys[place.b];
    return {std::move(place),
            {.q = reserve("q", group_ * per_head),
             .k = reserve("k", keys),
             .v = reserve("v", keys),
             .d_o = reserve("do", group_ * per_head),
             .per_head = per_head,
             .settings = settings_,
             .bias_variance = cast_variance("bias"),
             .sink_variance = cast_variance("sinks"),
             .numerics = numerics_,
             .wants_dbias = formats_.contains("dbias"),
             .stored = numerics_.weights ? numerics_.work : formats_.at("o")}};
  }

  static constexpr int64_t kSteps = 4;  // of `prepare`, which may run side by side

  void prepare(Part& part, int64_t step) {
    auto& [place, slice, after] = part;
    if (step == 0) fill(slice.q, "q", place, true);
    if (step == 1) fill(slice.d_o, "do", place, true);
    if (step == 2) fill(slice.k, "k", place, false);
    if (step != 3) return;
    fill(slice.v, "v", place, false);
    slice.states.resize(place.queries());
    slice.queries.reserve(place.queries());
    for (int64_t row = 0; row < place.queries(); ++row) {
      const Index at = place.locate(row, true);
      Query& query = slice.queries.emplace_back(pairs_.query(at[0], at[1], at[2]));
      if (!pairs_.gathers()) continue;
      query.begin = 0;
      query.end = std::ssize(place.keys);
    }
    results_.guess_output(slice, place);
  }

  void along_queries(Part& part, std::vector<OrderedJob>& jobs, size_t after) {
    // Rows that add to one row of dbias must do so in a fixed order, and so in one job.
    std::map<int64_t, std::vector<Range>> together;
    for (const Range rows : query_tiles(part.slice)) {
      together[results_.shares_bias() ? rows.begin % part.slice.per_head : rows.begin].push_back(
          rows);
    }
    for (auto& entry : together) {
      jobs.push_back({after, [this, &part, tiles = std::move(entry.second)] {
                        for (const Range rows : tiles)
                          results_.add(query_tile(part.slice, rows), part.place, rows);
                      }});
    }
  }

  void along_keys(Part& part, std::vector<OrderedJob>& jobs) {
    for (const Range keys : key_tiles(part.slice)) {
      const auto job = [=, this, &part] {
        results_.add(key_tile(part.slice, keys), part.place, keys);
      };
      jobs.push_back({part.after, job});
    }
  }

  [[nodiscard]] bool wants_keys() const {
    return formats_.contains("dk") || formats_.contains("dv");
  }

  // Returns false if the slices are left to the CPU.
  bool evaluate_on_gpu(std::vector<Part>& parts, int threads) {
    std::vector<Slice*> slices;
    slices.reserve(parts.size());
    for (Part& part : parts) slices.push_back(&part.slice);
    const std::vector<WholeSlice> found = offload(*numerics_.gpu, slices, wants_keys());
    if (found.empty() || !std::ranges::all_of(found, is_bounded)) return false;
    const uint64_t chosen = random_() % parts.size();
    cross_check(parts[chosen].slice, found[chosen], random_());
    parallel_for(std::ssize(parts), threads, [&](int64_t i) {
      const auto& [place, slice, after] = parts[i];
      results_.add(found[i].queries, place, {0, place.queries()});
      if (wants_keys()) results_.add(found[i].keys, place, {0, slice.k.value.rows()});
    });
    used_gpu_ = true;
    return true;
  }

  void evaluate(Range slices, int threads) {
    std::vector<Part> parts;
    for (int64_t i = slices.begin; i < slices.end; ++i) {
      Part part = outline(i);
      if (part.slice.per_head > 0) parts.push_back(std::move(part));
    }
    std::vector<OrderedJob> jobs;
    for (Part& part : parts) {
      for (int64_t step = 0; step < kSteps; ++step) {
        jobs.push_back({0, [this, &part, step] { prepare(part, step); }});
      }
      part.after = on_gpu_ ? 0 : jobs.size();
    }
    if (on_gpu_) {
      run_in_order(std::exchange(jobs, {}), threads);
      if (parts.empty() || evaluate_on_gpu(parts, threads)) return;
    }
    for (Part& part : parts) {
      along_queries(part, jobs, results_.shares_bias() ? jobs.size() : part.after);
      part.after = jobs.size();
    }
    if (wants_keys()) {
      for (Part& part : parts) along_keys(part, jobs);
    }
    run_in_order(jobs, threads);
  }

  const Arrays& inputs_;
  Settings settings_;
  Numerics numerics_;
  Pairs pairs_;
  Results results_;
  int64_t queries_;
  int64_t sample_;
  int64_t kv_heads_;
  int64_t group_;
  bool latent_;             // V is the first channels of K
  int64_t slices_of_head_;  // for each KV head of each sequence
  int64_t most_keys_;       // of a slice
  std::map<std::string, Format> formats_;
  std::map<std::string, Descale> descales_;
  std::minstd_rand random_;  // picks the tiles that the CPU computes again
  bool on_gpu_ = false;
  bool used_gpu_ = false;
};

}  // namespace
}  // namespace softmax

Expectations evaluate_softmax(const Case& c, const Settings& settings, const Arrays& inputs,
                              const Numerics& numerics, int threads) {
  return softmax::Evaluation(c, settings, inputs, numerics, threads).run(threads);
}

// A pair costs as much as 64 channels, a token as 32 pairs, and an element of a bias as a pair.
double softmax_work(const Case& c) {
  const double queries = std::ceil(c.real("tq") / c.real("sample"));
  const double tokens = c.real("hq") * c.real("tq") + c.real("hkv") * c.real("tk");
  const double width = (c.real("d") + c.real("dv")) / 2;
  double work =
      c.real("b") * (c.real("hq") * queries * c.real("tk") * (width + 64) + 32 * tokens * width);
  for (const char* name : {"mask", "bias"}) {
    if (c.text(name) == "none") continue;
    const Index shape = c.shape(c.operand(name));
    work += (c.text(name) == "causal" ? 1 : 64) * double(shape[0] * shape[2]) *
            double(shape[1] * shape[3]);
  }
  return work;
}

std::vector<int64_t> softmax_future(const Case& c, const Settings& settings, const Operand& operand,
                                    int64_t query) {
  const auto queries = sequence_lengths(c, "tq");
  auto firsts = sequence_lengths(c, "tk");
  for (size_t b = 0; b < firsts.size(); ++b) {
    const int64_t position = query + (settings.top_left ? 0 : firsts[b] - queries[b]);
    // A draft token sees none that comes after it in the call, whatever their positions.
    const int64_t end = c.meets({"tree"}) ? position : reach_of(settings, position - 1).second;
    // Keys that are appended count from the first of them.
    const int64_t before = operand.dimensions[1] == "tq" ? firsts[b] - queries[b] : 0;
    firsts[b] =
        operand.role == Role::query ? query : std::clamp<int64_t>(end, 0, firsts[b]) - before;
  }
  return firsts;
}

}  // namespace attncheck
