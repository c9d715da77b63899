# Faults in dropout.

fault(dropout_rate_in_4_bits inference "the rate that is drawn against is cut to sixteenths")
caught(dropout "softmax_attention tq=48 tk=97 d=64 dtype=bf16 dropout=0.1 grad=none seed=8227")
edit(softmax/options.hpp "static_cast<uint32_t>(rate * 0x1p32)" "static_cast<uint32_t>(rate * 16) << 28")

fault(dropout_not_rescaled inference "the weights that are kept are not divided by 1 - rate")
caught(dropout "softmax_attention tq=1 d=16 dtype=bf16 dropout=0.1 grad=none")
edit(softmax/pairs.hpp "0 : dropout.boost" "0 : 1")

fault(dropout_same_for_all_heads inference "the head is no part of the generator's counter")
caught(dropout "softmax_attention hq=2 tq=129 tk=97 d=40 dv=32 dtype=bf16 softcap=2 dropout=0.1 grad=none seed=6596")
edit(softmax/pairs.hpp "sequence.index), pair.head)" "sequence.index), 0)")

fault(dropout_transposed_in_backward training "the backward pass draws its mask with query and key swapped")
caught(range "softmax_attention tq=1 tk=17 d=16 dtype=fp16 dropout=0.17 seed=9391")
edit(softmax/pairs.hpp "kept = dropout_factor(sequence, pair)"
     "kept = dropout_factor(sequence, {pair.head, pair.key, pair.query})")

fault(dropout_seed_ignored inference "every call drops the same weights")
caught(dropout "softmax_attention tq=4 tk=73 d=64 dtype=bf16 dropout=0.1 grad=none seed=8227")
edit(softmax/options.hpp [[option_number(call, "seed", 0)]] "0")
