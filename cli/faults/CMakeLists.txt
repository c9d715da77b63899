target_sources(attncheck_cli PRIVATE catalogue.cpp faults.cpp other_rules.cpp plain_16_bit.cpp)
target_include_directories(attncheck_cli PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(attncheck_cli PRIVATE Eigen3::Eigen)
# The linker keeps one copy of Eigen's allocator, whose alignment depends on the instruction set.
set_source_files_properties(plain_16_bit.cpp TARGET_DIRECTORY attncheck_cli
                            PROPERTIES COMPILE_OPTIONS "${ATTNCHECK_ARCH_FLAGS}")
# With AVX-512, GCC 12 warns inside its own intrinsics (its bug 105593).
set_property(SOURCE plain_16_bit.cpp TARGET_DIRECTORY attncheck_cli APPEND PROPERTY COMPILE_OPTIONS
             $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
