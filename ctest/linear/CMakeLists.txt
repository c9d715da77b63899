add_library(linear_emulation STATIC emulation.cpp)
target_compile_options(linear_emulation PRIVATE -O1)
target_link_libraries(linear_emulation PUBLIC attncheck_fixtures PRIVATE Eigen3::Eigen)

attncheck_test(linear_test bound_test.cpp reference_test.cpp)
target_link_libraries(linear_test PRIVATE attncheck_properties linear_emulation)
