attncheck_test(cosine_test reference_test.cpp)
target_link_libraries(cosine_test PRIVATE attncheck_reference)

attncheck_pytest(cosine ctest/cosine/test_pytorch.py)
