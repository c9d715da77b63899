# How the options of serving stacks store their tensors, and what `verify` does not show of them.
attncheck_test(serving_test serving_test.cpp)
target_link_libraries(serving_test PRIVATE attncheck_reference)
