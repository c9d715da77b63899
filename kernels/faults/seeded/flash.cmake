# The flash kernel without its opt-in options, for one dtype and one head dim.
macro(flash_variant name kernel type dtype head_dim)
  variant(${name} ${kernel} flash softmax/flash.cu)
  edit(softmax/flash.cu "Types<Half, Bfloat16>, HeadDims<32, 64, 128, 256>"
                        "Types<${type}>, HeadDims<${head_dim}>")
  edit(softmax/flash.cu "dtype=fp16,bf16 d<=256 dv<=256"
                        "dtype=${dtype} d<=${head_dim} dv<=${head_dim}")
  edit(softmax/flash.cu "return choose_among<Sequence>(problem, CompiledWithOptions{});" "return {};")
  edit(softmax/flash.cu ".options = kOptionNames," "")
endmacro()

flash_variant(fp16 flash Half fp16 128)
flash_variant(bf16 flash Bfloat16 bf16 128)
flash_variant(wide flash Half fp16 256)
flash_variant(ordered flash_deterministic Bfloat16 bf16 128)

foreach(category indexing masks tails scaling precision memory synchronisation gradients dtypes)
  include(seeded/flash/${category}.cmake)
endforeach()
