# Each seeded fault must fail its stored case, which its control passes.
get_property(faults GLOBAL PROPERTY ATTNCHECK_FAULTS)
foreach(fault IN LISTS faults)
  add_test(NAME faults.${fault} COMMAND attncheck faults --replay ${fault})
  set_tests_properties(faults.${fault} PROPERTIES LABELS host)
endforeach()

# `limits` looks beyond a variant's domain, where it must be right or refuse.
add_test(NAME faults.ANarrowControlRefusesAWideHead
         COMMAND attncheck repro "gated_delta_rule t=1 d=192 dv=16 dtype=bf16" --property limits
                 --kernel $<TARGET_FILE:fault_control_chunk_gated_delta_rule>)
set_tests_properties(faults.ANarrowControlRefusesAWideHead PROPERTIES
  LABELS host PASS_REGULAR_EXPRESSION "head dims end at 128")

attncheck_test(faults_test faults_test.cpp)
target_compile_definitions(faults_test PRIVATE ATTNCHECK_CMAKE="${CMAKE_COMMAND}")
add_dependencies(faults_test attncheck_faults)
