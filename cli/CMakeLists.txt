add_library(attncheck_cli STATIC
  campaign.cpp campaign_folder.cpp list.cpp repro.cpp verify.cpp
  common/arguments.cpp common/console.cpp common/ctest_gpu.cpp common/earlier_runs.cpp
  common/out_files.cpp common/out_folder.cpp common/progress.cpp common/read_toml.cpp
  common/verdict_screen.cpp)
target_compile_definitions(attncheck_cli PUBLIC ATTNCHECK_VERSION="${PROJECT_VERSION}")
target_link_libraries(attncheck_cli
  PUBLIC attncheck_runner attncheck_log nlohmann_json::nlohmann_json)
foreach(folder bench compare faults gate regress report)
  add_subdirectory(${folder})
endforeach()

add_executable(attncheck command_line.cpp main.cpp)
target_link_libraries(attncheck PRIVATE attncheck_cli CLI11::CLI11)
set_target_properties(attncheck PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
