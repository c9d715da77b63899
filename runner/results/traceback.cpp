// Takes a traceback apart into its frames and its message.
#include "runner/results/traceback.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <iterator>
#include <vector>

#include "fixtures/text.hpp"

namespace attncheck::inline runner {
namespace {

using Lines = std::vector<std::string>;

constexpr int64_t kFramesKept = 2;
constexpr int64_t kLinesAtEachEnd = 4;  // Triton's errors quote the source, and end with the cause

struct Traceback {
  Lines lead;    // as "in the backward pass:"
  Lines frames;  // each with its line of source
  Lines message;
};

// As the line of carets under a line of source does.
bool only_points(const std::string& line) {
  return line.find_first_not_of(" ^~") == std::string::npos;
}

Traceback take_apart(const std::string& text) {
  Traceback parts;
  for (const auto& line : split(text, "\n")) {
    const bool in_frames = !parts.frames.empty() && parts.message.empty();
    if (line.starts_with("  File \"") && (in_frames || parts.frames.empty())) {
      if (!in_frames) parts.lead.swap(parts.message);
      parts.frames.push_back(line);
    } else if (in_frames && line.starts_with("  ")) {
      if (!only_points(line)) parts.frames.back() += "\n" + line;
    } else {
      parts.message.push_back(line);
    }
  }
  return parts;
}

// Not of a framework, of attncheck or of Python's own library. The kernel may be an installed
// package.
bool is_own(const std::string& frame) {
  const std::string place = frame.substr(0, frame.find('\n'));
  const auto has = [&](const std::string& part) { return place.find(part) != std::string::npos; };
  if (has("/attncheck/_") || has("\"<string>\"")) return false;
  if (!has("-packages/")) return !has("/lib/python3");
  return std::ranges::none_of(std::array{"torch", "triton", "numpy", "jax", "jaxlib", "einops"},
                              [&](const std::string& x) { return has("-packages/" + x + "/"); });
}

}  // namespace

std::string abridged(const std::string& text) {
  auto [lines, frames, message] = take_apart(text);
  const size_t all = frames.size() + message.size();
  if (std::ranges::any_of(frames, is_own)) std::erase_if(frames, std::not_fn(is_own));
  const int64_t surplus = std::max<int64_t>(std::ssize(frames) - kFramesKept, 0);
  // What Python prints at a fatal signal has the last frame first, and ends in a list of modules.
  if (!lines.empty() && lines.back().ends_with("(most recent call first):")) {
    frames.erase(frames.end() - surplus, frames.end());
    message.clear();
  } else {
    frames.erase(frames.begin(), frames.begin() + surplus);
  }
  if (std::ssize(message) > 2 * kLinesAtEachEnd + 1) {
    message.erase(message.begin() + kLinesAtEachEnd + 1, message.end() - kLinesAtEachEnd);
    message[kLinesAtEachEnd] = "...";
  }
  std::ranges::copy(frames, std::back_inserter(lines));
  std::ranges::copy(message, std::back_inserter(lines));
  if (frames.size() + message.size() < all)
    lines.emplace_back("(abridged; the command below shows all of it)");
  return join(lines, "\n");
}

std::string without_frames(const std::string& text) { return join(take_apart(text).message, "\n"); }

std::string in_one_line(const std::string& text, size_t most_bytes) {
  Lines lines = split(text, "\n");
  std::erase_if(lines, only_points);
  if (lines.empty()) return "";
  std::string line = lines[0];
  if (line.ends_with(':') && lines.size() > 1) line += " " + join(split(lines.back()), " ");
  if (line.size() <= most_bytes) return line;
  while (most_bytes > 0 && (line[most_bytes] & 0xC0) == 0x80) --most_bytes;  // inside a character
  return line.substr(0, most_bytes) + "...";
}

}  // namespace attncheck::inline runner
