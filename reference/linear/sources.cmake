target_sources(attncheck_reference PRIVATE
  linear/operators.cpp linear/signatures.cpp linear/values.cpp)
set_source_files_properties(linear/values.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
