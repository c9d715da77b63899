// Tries the usual orders of axes against the shapes in a file.
#include "cli/compare/layouts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "cli/compare/appended.hpp"
#include "cli/compare/optional_tensors.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/placement.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

using Orders = std::map<std::string, std::string>;  // under "", the one for all other tensors

Orders parse_orders(const Signature& signature, const std::string& text) {
  Orders orders;
  for (const auto& word : split(text, " ,")) {
    const size_t equals = word.find('=');
    std::string name;
    if (equals != std::string::npos) {
      const Operand* operand = recognise(signature, word.substr(0, equals));
      if (!operand)
        throw unknown_name("tensor", word.substr(0, equals), names_of(signature.operands));
      name = operand->name;
    }
    const std::string order = as_order(word.substr(equals + 1));
    if (order.empty()) {
      throw UsageError(fmt::format(
          "--layout {}: a layout orders some of the letters b, t, h and d, as in bhtd", word));
    }
    if (!orders.emplace(name, order).second) throw UsageError("--layout is given twice: " + word);
  }
  return orders;
}

// A statistic has heads before tokens in FlashAttention and PyTorch, whatever the layout of q.
// A mask or a bias may lack its first axes, as in broadcasting.
std::vector<std::string> orders_for(const Case& c, const NamedTensors& named,
                                    const Operand& operand, const Orders& asked) {
  if (!operand.order.empty() || operand.role == Role::index || operand.dimensions.size() == 1) {
    const std::string own = shown_order(c, operand, "bthd");
    const auto saved = named.operands.find(operand.name);
    const size_t rank = saved == named.operands.end() ? own.size() : saved->second.shape.size();
    if (operand.name == "state_indices") return {own.substr(0, std::max<size_t>(rank, 1))};
    return {own.substr(own.size() - std::min(rank, own.size()))};
  }
  std::string order = asked.at(asked.contains(operand.name) ? operand.name
                               : asked.contains(operand.of) ? operand.of
                                                            : "");
  // A pool of pages has all four axes even where Q lacks one, and a pool of tokens has three.
  if (operand.cache && has_page_table(named) && !asked.contains(operand.name)) {
    if (named.operands.at("k").shape.size() == 3) return {"bhd"};
    if (c.meets({"kv_layout"})) return {"bhtd"};
    if (order.size() < 4) return {"bthd"};
  }
  std::erase_if(order, [&](char x) { return c.axes(operand).find(x) == std::string::npos; });
  const size_t tokens = order.find("th");
  if (operand.role != Role::statistic || asked.contains(operand.name) ||
      tokens == std::string::npos) {
    return {order};
  }
  return {std::string(order).replace(tokens, 2, "ht"), order};
}

// Adds the sizes of one tensor to the case, or says why they do not fit.
std::string add_sizes(Case& c, const NamedTensors& named, const Operand& operand,
                      const std::string& order) {
  if (operand.role == Role::index) return "";
  const FileTensor& tensor = named.operands.at(operand.name);
  const std::string axes = c.axes(operand);
  const std::string shown = fmt::format("{} [{}]", tensor.name, fmt::join(tensor.shape, ", "));
  // A reduction may have kept the channel axis, with a size of 1.
  const bool kept = axes.find('d') == std::string::npos &&
                    tensor.shape.size() == order.size() + 1 && tensor.shape.back() == 1;
  if (tensor.shape.size() != order.size() && !kept) {
    return fmt::format("{} does not have the {} axes {}", shown, order.size(), order);
  }
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const size_t at = order.find(axes[axis]);
    const std::string size = std::to_string(at == std::string::npos ? 1 : tensor.shape[at]);
    const std::string& key = operand.dimensions[axis];
    if (axis < 2 && is_saved_rearranged(c, named, operand)) {
      if (axis == 0 || !operand.cache || !has_page_table(named)) continue;
      c.keys["page"] = size;
      continue;
    }
    // What broadcasts is fitted once the other sizes are known.
    if (std::ranges::count(c.signature->derived, operand.dimensions[0], &Derived::name) > 0) break;
    if (contains(names_of(c.signature->derived), key) &&
        !contains(names_of(c.signature->options), key))
      continue;
    if (const auto known = c.keys.emplace(key, size).first; known->second != size) {
      return fmt::format("{} has {}={}, which is {} elsewhere", shown, key, size, known->second);
    }
  }
  return "";
}

// Whether a mask of two axes is [b, tk], and not [tq, tk]. An attention_mask, as transformers calls
// it, is so even where both would fit.
bool has_row_per_sequence(const Case& c, const FileTensor& mask) {
  return mask.shape[0] == c.integer("b") &&
         (mask.shape[0] != c.integer("tq") || last_word(mask.name) == "attention_mask");
}

// An axis of size 1 may stand anywhere.
bool reads_alike(const NamedTensors& named, const Layout& a, const Layout& b) {
  const auto long_axes = [&](const Layout& layout) {
    std::string letters;
    for (const auto& [name, tensor] : named.operands) {
      const std::string& order = layout.orders.at(name);
      for (size_t i = 0; i < order.size(); ++i) {
        if (tensor.shape[i] > 1) letters += order[i];
      }
    }
    return letters;
  };
  return a.c == b.c && long_axes(a) == long_axes(b);
}

// Adds the layouts that follow `asked` and fit. Returns why the first that did not fit did not.
std::string add_layouts(const NamedTensors& named, const Case& given, const Orders& asked,
                        std::vector<Layout>& found) {
  std::vector<Layout> partial{
      {.words = asked.at(""),
       .c = given,
       .packed = is_saved_rearranged(given, named, given.signature->operands[0])}};
  std::string misfit;
  for (const Operand& operand : given.signature->operands) {
    const bool present = named.operands.contains(operand.name);
    auto orders = orders_for(given, named, operand, asked);
    if (!present) orders.resize(1);
    std::vector<Layout> longer;
    for (const Layout& start : partial) {
      for (const auto& order : orders) {
        Layout layout = start;
        layout.orders[operand.name] = order;
        if (orders.size() > 1 || asked.contains(operand.name)) {
          layout.words += "," + operand.name + "=" + order;
        }
        const auto why = present ? add_sizes(layout.c, named, operand, order) : "";
        if (why.empty()) longer.push_back(std::move(layout));
        if (misfit.empty()) misfit = why;
      }
    }
    if (longer.empty()) return misfit;
    misfit.clear();
    partial = std::move(longer);
  }
  for (Layout& layout : partial) {
    try {
      derive_csr_lengths(layout.c, named);
      derive_key_lengths(layout.c, named);
      std::vector<std::string> words;
      words.reserve(layout.c.keys.size());
      for (const auto& [key, value] : layout.c.keys) words.push_back(key + "=" + value);
      layout.c = parse_case(*given.signature, words);
      for (const auto& [name, tensor] : named.operands) {
        const Operand& operand = given.operand(name);
        if (operand.role != Role::parameter || operand.needs.empty()) continue;
        std::string& order = layout.orders.at(name);
        if (order == "ts" && has_row_per_sequence(layout.c, tensor)) order = "bs";
        layout.c =
            with_saved_shape(layout.c, operand, shape_as(tensor, order, given.axes(operand)));
      }
    } catch (const UsageError& error) {
      return error.what();
    }
    const auto alike = [&](const Layout& other) { return reads_alike(named, layout, other); };
    if (std::ranges::none_of(found, alike)) found.push_back(layout);
  }
  return "";
}

std::vector<std::string> usual_orders(const NamedTensors& named, const Case& given) {
  const FileTensor& first = named.operands.at(given.signature->operands.front().name);
  if (first.shape.size() == 2) return {"td"};
  const Operand& operand = given.signature->operands.front();
  if (operand.dimensions.size() == 3) return {"bthd", "bhdt"};
  if (first.shape.size() == 3 && is_saved_rearranged(given, named, operand)) return {"thd"};
  if (is_saved_rearranged(given, named, operand)) return {"bthd"};
  if (first.shape.size() == 3 && has_page_table(named)) return {"bhd"};
  if (first.shape.size() == 3) return {"thd", "htd", "btd"};
  return {"bthd", "bhtd"};
}

std::string choices(const std::vector<Layout>& layouts) {
  std::vector<std::string> lines;
  for (const Layout& layout : layouts) {
    std::vector<std::string> sizes;
    sizes.reserve(layout.c.signature->dimensions.size());
    for (const auto& d : layout.c.signature->dimensions) {
      sizes.push_back(d.name + "=" + layout.c.text(d.name));
    }
    lines.push_back(fmt::format("--layout {} ({})", layout.words, join(sizes, " ")));
  }
  return join(lines, " or ");
}

}  // namespace

std::string as_order(const std::string& word) {
  std::string order = lower_case(word);
  std::ranges::replace(order, 's', 't');
  const bool valid = order.find_first_not_of("bthd") == std::string::npos &&
                     std::set(order.begin(), order.end()).size() == order.size();
  return valid ? order : "";
}

std::vector<Layout> usual_layouts(const NamedTensors& named, const Case& given) {
  std::vector<Layout> found;
  for (const auto& order : usual_orders(named, given)) {
    add_layouts(named, given, {{"", order}}, found);
    // The attention functions of transformers take bhtd and return bthd.
    if (order == "bhtd") add_layouts(named, given, {{"", order}, {"o", "bthd"}}, found);
  }
  return found;
}

Layout choose_layout(const NamedTensors& named, const Case& given, const std::string& asked) {
  Orders orders = parse_orders(*given.signature, asked);
  std::vector<Layout> found;
  std::vector<std::string> misfits;
  for (const auto& order :
       orders.contains("") ? std::vector{orders.at("")} : usual_orders(named, given)) {
    orders[""] = order;
    misfits.push_back(fmt::format("as {}, {}", order, add_layouts(named, given, orders, found)));
  }
  if (found.size() == 1) return found[0];
  if (found.size() > 1) throw UsageError("the layout is ambiguous: give " + choices(found));
  const auto others = usual_layouts(named, given);
  throw UsageError(fmt::format("the shapes do not fit together: {}{}", join(misfits, "; "),
                               others.empty() ? "" : "; they would fit " + choices(others)));
}

}  // namespace attncheck
