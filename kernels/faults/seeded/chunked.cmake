# The chunked kernels in bf16, without the launches and branches that the operator does not use.
macro(chunked_variant name heads delta_rule)
  variant(${name} ${name} chunked chunked/chunked.cu)
  edit(chunked/chunked.cu "d<=256 dv<=256" "dtype=bf16 d<=96 dv<=96 b<=8 ${heads}<=8 t<=1024")
  edit(chunked/chunked.cu "if (problem.given.normalize)" "if (false)")
  edit(chunked/chunks.hpp "  bool delta_rule;" "  static constexpr bool delta_rule = ${delta_rule};")
  edit(chunked/problem.hpp ".delta_rule = given.beta.present()," "")
endmacro()

chunked_variant(chunk_gla h false)
chunked_variant(chunk_ssd h false)
chunked_variant(chunk_gated_delta_rule hv true)

foreach(category chunks decay delta_rule)
  include(seeded/chunked/${category}.cmake)
endforeach()
