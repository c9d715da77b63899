# What `verify` does not show of the decoding kernels.
attncheck_test(decode_test decode_test.cpp)
target_link_libraries(decode_test PRIVATE dlpack::dlpack)
target_compile_options(decode_test PRIVATE -Wno-unknown-pragmas)
