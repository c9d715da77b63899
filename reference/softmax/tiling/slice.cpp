// Cuts a slice into tiles.
#include "reference/softmax/tiling/slice.hpp"

#include <span>

namespace attncheck::softmax {
namespace {

// Tiles hold up to 800,000 pairs, so that memory stays linear in the length.
void add_tiles(std::vector<Range>& tiles, Range lines, int64_t length) {
  const int64_t step = std::clamp<int64_t>(800'000 / (length + 1), 8, 64);
  for (int64_t first = lines.begin; first < lines.end; first += step) {
    tiles.push_back({first, std::min(first + step, lines.end)});
  }
}

}  // namespace

std::vector<Range> query_tiles(const Slice& slice) {
  const int64_t rows = slice.q.value.rows();
  const int64_t together = slice.per_head == 1 ? rows : slice.per_head;
  std::vector<Range> tiles;
  for (int64_t first = 0; first < rows; first += together) {
    add_tiles(tiles, {first, first + together}, slice.k.value.rows());
  }
  return tiles;
}

std::vector<Range> key_tiles(const Slice& slice) {
  std::vector<Range> tiles;
  add_tiles(tiles, {0, slice.k.value.rows()}, slice.q.value.rows());
  return tiles;
}

Range keys_seen_by(const Slice& slice, Range rows) {
  return {slice.queries[rows.begin].begin, slice.queries[rows.end - 1].end};
}

std::vector<Range> queries_that_see(const Slice& slice, Range keys) {
  const std::span head(slice.queries.data(), slice.per_head);
  const auto count = [&](auto before) {
    return std::partition_point(head.begin(), head.end(), before) - head.begin();
  };
  const int64_t first = count([&](const Query& query) { return query.end <= keys.begin; });
  const int64_t end =
      std::max(first, count([&](const Query& query) { return query.begin < keys.end; }));
  std::vector<Range> heads;
  for (int64_t start = 0; start < std::ssize(slice.states); start += slice.per_head) {
    heads.push_back({.begin = start + first, .end = start + end});
  }
  return heads;
}

}  // namespace attncheck::softmax
