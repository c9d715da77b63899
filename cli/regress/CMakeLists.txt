# The files of regressions/ are embedded, so that an installed executable has them.
file(GLOB files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/regressions/*.toml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
foreach(file IN LISTS files)
  cmake_path(GET file FILENAME name)
  file(READ ${file} text)
  string(APPEND embedded "{\"${name}\", R\"attncheck_toml(${text})attncheck_toml\"},\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/regressions.inc CONTENT "@embedded@" @ONLY)

target_sources(attncheck_cli PRIVATE
  check_case.cpp check_cost.cpp regress.cpp regression.cpp save.cpp select.cpp)
target_include_directories(attncheck_cli PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(attncheck_cli PRIVATE tomlplusplus::headers)
