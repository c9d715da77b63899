target_sources(attncheck_cli PRIVATE
  baseline.cpp bench_command.cpp changes.cpp command.cpp cost_comparison.cpp default_timed_cases.cpp
  error_growth.cpp gate_run.cpp known_failures.cpp plugin_file.cpp previous.cpp sources.cpp
  speed_gate.cpp unseen_by_git.cpp)
target_link_libraries(attncheck_cli PRIVATE tomlplusplus::headers)
