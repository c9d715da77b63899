// The values of the linear family's inputs. Like patterns, they never change.
#include "reference/linear/values.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "fixtures/errors.hpp"
#include "fixtures/patterns.hpp"

namespace attncheck::linear {
namespace {

// A log gate is −(least + width · a uniform number); before a softplus it lies about `centre`.
struct Regime {
  std::string_view name;
  double least;
  double width;
  double centre;

  [[nodiscard]] double log_gate(double unit) const { return 0 - (least + width * unit); }
};

// All but two remember across chunks, where most faults are. `mixed` draws from the others.
constexpr std::array<Regime, 6> kRegimes{{{"slow", 0, 0x1p-5, -4.5},
                                          {"faint", 0, 0x1p-10, -8},
                                          {"zero", 0, 0, -30},
                                          {"usual", 0, 1.5, 0},
                                          {"strong", 4, 28, 18},
                                          {"mixed", 0, 0, 0}}};

// The gates of a case. With `mixed`, each head and channel has its own regime, and about one token
// in 64 wipes the state.
class Gates {
 public:
  explicit Gates(const Case& c) : regime_(&find_named(kRegimes, "gates", c.text("gates"))) {}

  [[nodiscard]] const Regime& regime(const Site& s, int64_t head, int64_t channel) const {
    if (!mixed()) return *regime_;
    return regime_of(random_word(regime_site(s, head, channel)));
  }

  // Sets the elements of the row at which the state is wiped.
  void wipe(const Site& s, std::span<double> row, double value) const {
    if (!mixed()) return;
    const auto words = random_words(s, row.size(), 1);
    for (size_t i = 0; i < row.size(); ++i) row[i] = words[i] % 64 == 0 ? value : row[i];
  }

  void log_gates(const Site& s, std::span<double> row) const {
    unit_row(s, row);
    if (mixed()) {
      const auto words = random_words(regime_site(s, s.at[2], 0), row.size());
      for (size_t i = 0; i < row.size(); ++i) row[i] = regime_of(words[i]).log_gate(row[i]);
    } else {
      for (double& x : row) x = regime_->log_gate(x);
    }
    wipe(s, row, -100);
  }

  // 1 − eᵍ, for the gates at the same sites. IEEE 754 does not fix the last bit of exp.
  void forgotten(Site s, std::span<double> row) const {
    s.stream = stream_of("g");
    log_gates(s, row);
    for (double& x : row) {
      double kept = 1 + x * 0x1p-24;
      for (int i = 0; i < 24; ++i) kept *= kept;
      x = 1 - kept;
    }
  }

 private:
  static Site regime_site(const Site& s, int64_t head, int64_t channel) {
    return {.seed = s.seed, .stream = stream_of("gates"), .at = {0, 0, head, channel}};
  }
  static const Regime& regime_of(uint32_t word) { return kRegimes[word % 8 % 5]; }
  [[nodiscard]] bool mixed() const { return regime_ == &kRegimes.back(); }

  const Regime* regime_;
};

bool is_broadcast(const Case& c, const std::string& tensor, char axis) {
  return c.text(tensor + ".stride_" + axis) == "0";
}

// The case's pattern, with each row that is not 0 scaled to this length.
RowMaker rows_of_length(const Case& c, double length, bool broadcast) {
  return [=, pattern = pattern_rows(c)](const Site& site, std::span<double> row) {
    pattern(site, row);
    if (broadcast) std::ranges::fill(row, double(row[0]));
    double sum = 0;
    for (const double x : row) sum += x * x;
    for (double& x : row) x *= sum > 0 ? length / std::sqrt(sum) : 0;
  };
}

// The unit vector that RWKV-7's a and b share. It repeats along any axis where either does.
RowMaker removal_rows(const Case& c) {
  std::array<bool, 4> repeats{};
  for (int axis = 0; axis < 4; ++axis) {
    repeats[axis] = is_broadcast(c, "a", "bthd"[axis]) || is_broadcast(c, "b", "bthd"[axis]);
  }
  return [repeats, make = rows_of_length(c, 1, repeats[3])](Site site, std::span<double> row) {
    site.stream = stream_of("a");
    site.role = Role::key;
    for (int axis = 0; axis < 3; ++axis) site.at[axis] *= repeats[axis] ? 0 : 1;
    make(site, row);
  };
}

}  // namespace

std::vector<std::string> gate_regimes() { return names_of(kRegimes); }

RowMaker normal_rows(const Case& /*c*/) { return normal_row; }

RowMaker headless_rows(const Case& c) {
  return [pattern = pattern_rows(c), channels = c.integer("d")](Site s, std::span<double> row) {
    std::swap(s.at[2], s.at[3]);
    s.channels = channels;
    pattern(s, row);
  };
}

RowMaker gate_rows(const Case& c) { return std::bind_front(&Gates::log_gates, Gates(c)); }

RowMaker raw_gate_rows(const Case& c) {
  if (!c.meets({"gate_in_kernel"})) return gate_rows(c);
  return [gates = Gates(c)](const Site& site, std::span<double> row) {
    normal_row(site, row);
    gates.wipe(site, row, 130);
  };
}

RowMaker gate_bias_rows(const Case& c) {
  return elementwise([gates = Gates(c)](const Site& s) {
    return gates.regime(s, s.at[0], s.at[1]).centre + normal(s) / 2;
  });
}

RowMaker log_rate_rows(const Case& /*c*/) {
  return elementwise([](const Site& s) { return 1.5 * unit(s) - 0.75; });
}

// A normaliser needs positive features.
RowMaker feature_rows(const Case& c) {
  if (!c.meets({"normalize"})) return pattern_rows(c);
  return [pattern = pattern_rows(c)](const Site& site, std::span<double> row) {
    pattern(site, row);
    for (double& x : row) x = std::abs(x) + 0.1;
  };
}

RowMaker gla_key_rows(const Case& c) {
  if (!c.meets({"hgrn2"})) return pattern_rows(c);
  return std::bind_front(&Gates::forgotten, Gates(c));
}

// A gain may shorten a key, but not lengthen it.
RowMaker unit_key_rows(const Case& c) {
  if (c.meets({"l2norm"})) return pattern_rows(c);
  const double gain = std::max(1.0, std::abs(c.real("k.gain")));
  return rows_of_length(c, 1 / gain, is_broadcast(c, "k", 'd'));
}

RowMaker beta_rows(const Case& c) {
  if (c.meets({"beta_sigmoid"})) return elementwise([](const Site& s) { return 2 * normal(s); });
  return elementwise([](const Site& s) { return std::clamp(1.125 * unit(s) - 0.0625, 0.0, 1.0); });
}

// A slot takes in about as much as it forgets, so that the scores keep their size.
RowMaker slot_rows(const Case& c) {
  return [gates = Gates(c)](const Site& site, std::span<double> row) {
    std::vector<double> units(row.size());
    unit_row(site, units);
    gates.forgotten(site, row);
    for (size_t i = 0; i < row.size(); ++i) row[i] = (row[i] + 0.125) * units[i];
  };
}

RowMaker rwkv7_a_rows(const Case& c) {
  return [removal = removal_rows(c)](const Site& site, std::span<double> row) {
    removal(site, row);
    for (double& x : row) x = 0 - x;
  };
}

// b = −a times a rate by token and a rate E by channel that stays the same over time. Each
// transition is then a contraction in the norm of E⁻¹, although b aᵀ is not symmetric.
RowMaker rwkv7_b_rows(const Case& c) {
  return [removal = removal_rows(c)](Site site, std::span<double> row) {
    removal(site, row);
    const double rate = unit(site);
    site.stream = stream_of("b by channel");
    site.at[1] = 0;
    std::vector<double> units(row.size());
    unit_row(site, units);
    for (size_t i = 0; i < row.size(); ++i) row[i] *= rate * (1 + units[i]) / 2;
  };
}

RowMaker step_rows(const Case& /*c*/) { return unit_row; }

// One in 128 lies past 20, where kernels leave the softplus out.
RowMaker raw_step_rows(const Case& c) {
  if (!c.meets({"delta_softplus"})) return step_rows(c);
  return elementwise([](const Site& s) { return random_word(s, 1) % 128 == 0 ? 21 : normal(s); });
}

RowMaker step_bias_rows(const Case& /*c*/) {
  return elementwise([](const Site& s) { return unit(s) / 2; });
}

// Steps are 1/2 on average.
RowMaker rate_rows(const Case& c) {
  return elementwise([gates = Gates(c)](const Site& s) {
    return 2 * gates.regime(s, s.at[0], s.at[1]).log_gate(unit(s));
  });
}

}  // namespace attncheck::linear
