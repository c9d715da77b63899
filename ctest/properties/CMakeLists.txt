# Plugins for the tests: right kernels that round as each profile allows, and broken ones.
add_library(test_emulation STATIC emulation.cpp)
target_link_libraries(test_emulation PUBLIC attncheck_fixtures dlpack::dlpack)
target_compile_options(test_emulation PRIVATE ${ATTNCHECK_ARCH_FLAGS})
foreach(plugin IN ITEMS rounding_kernels broken_kernels slot_kernels)
  add_library(${plugin} MODULE ${plugin}.cpp)
  target_link_libraries(${plugin} PRIVATE test_emulation)
endforeach()

attncheck_test(properties_test failure_test.cpp generator_test.cpp judge_test.cpp profile_test.cpp
               added_operator_test.cpp dropout_mask_test.cpp runner_test.cpp scale_test.cpp
               steering_test.cpp)
target_link_libraries(properties_test PRIVATE attncheck_runner nlohmann_json::nlohmann_json)
target_compile_definitions(properties_test PRIVATE
  ROUNDING_KERNELS="$<TARGET_FILE:rounding_kernels>" BROKEN_KERNELS="$<TARGET_FILE:broken_kernels>"
  SLOT_KERNELS="$<TARGET_FILE:slot_kernels>")
add_dependencies(properties_test rounding_kernels broken_kernels slot_kernels)

# Every bundled kernel × property, once for each device.
add_executable(bundled_test bundled_test.cpp)
target_link_libraries(bundled_test PRIVATE attncheck_test_support attncheck_runner)
add_dependencies(bundled_test attncheck)
set(gpu_resources RESOURCE_GROUPS gpus:1)
foreach(label IN ITEMS host gpu)
  gtest_discover_tests(bundled_test TEST_FILTER "${label}.*" TEST_LIST bundled_${label}_tests
                       DISCOVERY_TIMEOUT 60 PROPERTIES LABELS ${label} ${${label}_resources})
endforeach()
