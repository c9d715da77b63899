# The chunked kernels in bf16, without the launches and branches that the operator does not use.
# Each keeps one variant of the forward pass: the narrow one, or the one for any dtype and head dim.
macro(chunked_variant name heads delta_rule narrow)
  variant(${name} ${name} chunked chunked/chunked.cu)
  edit(chunked/chunked.cu "d<=256 dv<=256" "dtype=bf16 d<=96 dv<=96 b<=8 ${heads}<=8 t<=1024")
  edit(chunked/chunked.cu "if (problem.given.normalize)" "if (false)")
  edit(chunked/chunked.cu "if (p.terms == 1 && p.k.columns() <= 2 * kTile)" "if constexpr (${narrow})")
  if(${narrow})
    edit(chunked/chunked.cu [[> 256) return "head dims end at 256"]] [[> 128) return "head dims end at 128"]])
  endif()
  edit(chunked/chunks.hpp "  bool delta_rule;" "  static constexpr bool delta_rule = ${delta_rule};")
  edit(chunked/problem.hpp ".delta_rule = given.beta.present()," "")
endmacro()

chunked_variant(chunk_gla h false true)
chunked_variant(chunk_ssd h false false)
chunked_variant(chunk_gated_delta_rule hv true true)

foreach(category chunks decay delta_rule)
  include(seeded/chunked/${category}.cmake)
endforeach()
