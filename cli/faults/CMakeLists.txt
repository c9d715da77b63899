target_sources(attncheck_cli PRIVATE catalogue.cpp faults.cpp other_rules.cpp plain_16_bit.cpp)
target_include_directories(attncheck_cli PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(attncheck_cli PRIVATE Eigen3::Eigen)
