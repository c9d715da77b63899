add_library(linear_emulation STATIC emulation.cpp)
target_compile_options(linear_emulation PRIVATE -O1)
target_link_libraries(linear_emulation PUBLIC attncheck_fixtures PRIVATE Eigen3::Eigen)

attncheck_test(linear_test bound_test.cpp reference_test.cpp)
target_link_libraries(linear_test PRIVATE attncheck_properties linear_emulation)

set(linear ${PROJECT_SOURCE_DIR}/reference/linear)
target_sources(attncheck_formulas PRIVATE
  ${linear}/formula.cpp ${linear}/formula/autodiff.cpp ${linear}/formula/head.cpp)
attncheck_test(linear_formula_test formula_test.cpp)
target_link_libraries(linear_formula_test PRIVATE attncheck_formulas rapidcheck)
