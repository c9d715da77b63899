# The flash kernel's variant with options, for one dtype and one head dim. It takes dense calls too.
macro(options_variant name type dtype head_dim)
  variant(${name} flash flash softmax/flash.cu)
  edit(softmax/flash.cu "Types<Half, Bfloat16>, HeadDims<128, 256>"
                        "Types<${type}>, HeadDims<${head_dim}>")
  edit(softmax/flash.cu "dtype=fp16,bf16 d<=256 dv<=256"
                        "dtype=${dtype} d<=${head_dim} dv<=${head_dim}")
  edit(softmax/flash.cu "if (options.any) return" "return")
  edit(softmax/flash.cu "return choose_among<Dense>(problem, Compiled{});" "")
endmacro()

options_variant(training Half fp16 32)

# Without the backward pass, which takes most of the time to compile.
options_variant(inference Bfloat16 bf16 64)
edit(softmax/flash.cu "run_backward<T, D, S>" "nullptr")
edit(softmax/flash.cu "run<Order, &Variant::backward>" "nullptr")

foreach(category varlen windows scores biases dropout)
  include(seeded/options/${category}.cmake)
endforeach()
