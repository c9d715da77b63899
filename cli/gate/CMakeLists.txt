target_sources(attncheck_cli PRIVATE
  baseline.cpp changes.cpp command.cpp growth.cpp known.cpp review.cpp sources.cpp)
target_link_libraries(attncheck_cli PRIVATE tomlplusplus::headers)
