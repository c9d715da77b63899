target_sources(attncheck_cli PRIVATE
  baseline.cpp bench_command.cpp
  changes.cpp command.cpp comparison.cpp growth.cpp known.cpp previous.cpp gate_run.cpp
  plugin_file.cpp shapes.cpp sources.cpp speed.cpp unseen.cpp)
target_link_libraries(attncheck_cli PRIVATE tomlplusplus::headers)
