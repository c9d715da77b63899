// A ggml graph of one ggml_flash_attn_ext, whose tensors keep the strides and the alignment that
// they have in host memory.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/ggml/library.hpp"

namespace attncheck::ggml {

// A tensor in host memory, in ggml's terms.
struct Strided {
  const char* name;
  const char* dtype;
  std::byte* data;
  std::array<int64_t, 4> ne;  // sizes, the innermost first
  std::array<int64_t, 4> nb;  // strides in bytes, but nb[0] is the size of a whole row
  bool guarded;               // it lies between guard bands already

  [[nodiscard]] int64_t rows() const { return ne[1] * ne[2] * ne[3]; }
  [[nodiscard]] int64_t span() const;  // in bytes
};

Strided dense(const char* name, const char* dtype, void* data, std::array<int64_t, 4> ne,
              int64_t element_bytes);

struct Attention {
  Strided q, k, v, o;
  std::optional<Strided> mask, sinks;
  float scale;
  float max_bias;
  float softcap;
  bool f32_precision;
};

class Graph {
 public:
  // Touches no data.
  Graph(const Library& library, const Attention& attention);

  [[nodiscard]] bool is_supported() const;
  // Empty, or what went wrong. Throws std::bad_alloc.
  std::string run();

 private:
  struct Placed {
    Strided host;
    bool in_place;
    size_t offset;  // of the first element in the buffer
    Tensor* owner;  // an input's view is of this; the result is its own
    Tensor* view;
    Tensor* bytes;  // the whole of a buffer that holds a copy
    size_t size;
    std::shared_ptr<Buffer> buffer;
  };

  Tensor* add_input(const Strided& host);
  void allocate(Placed& x);
  [[nodiscard]] bool guards_hold(const Placed& x) const;

  const Library& ggml_;
  std::unique_ptr<Context, void (*)(Context*)> context_;
  std::vector<Placed> placed_;
  Tensor* result_;
};

}  // namespace attncheck::ggml
