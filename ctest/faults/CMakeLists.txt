# Each seeded fault must fail its stored case, which its control passes.
get_property(faults GLOBAL PROPERTY ATTNCHECK_FAULTS)
foreach(fault IN LISTS faults)
  add_test(NAME faults.${fault} COMMAND attncheck faults --replay ${fault})
  set_tests_properties(faults.${fault} PROPERTIES LABELS host)
endforeach()

attncheck_test(faults_test faults_test.cpp)
target_compile_definitions(faults_test PRIVATE ATTNCHECK_CMAKE="${CMAKE_COMMAND}")
add_dependencies(faults_test attncheck_faults)
