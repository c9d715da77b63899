# The files of regressions/ are embedded, so that an installed executable has them.
file(GLOB files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/regressions/*.toml)
attncheck_embed(attncheck_cli regressions ${files})

target_sources(attncheck_cli PRIVATE
  check_case.cpp check_cost.cpp regress.cpp regression.cpp save.cpp select.cpp)
target_link_libraries(attncheck_cli PRIVATE tomlplusplus::headers)
