# The executable carries these Python sources, so that it needs no package beside it.
set(scripts ${PROJECT_SOURCE_DIR}/python/attncheck/_pt.py ${CMAKE_CURRENT_SOURCE_DIR}/script.py.in
            ${CMAKE_CURRENT_SOURCE_DIR}/softmax_attention.py.in)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${scripts})
set(entries "")
foreach(script IN LISTS scripts)
  file(READ ${script} text)
  cmake_path(GET script STEM name)
  string(APPEND entries "{\"${name}\", R\"python(${text})python\"},\n")
endforeach()
file(CONFIGURE OUTPUT scripts.cpp @ONLY CONTENT [[
#include "cli/compare/scripts.hpp"
const std::map<std::string, std::string>& attncheck::scripts() {
  static const std::map<std::string, std::string> all{@entries@};
  return all;
}
]])

target_sources(attncheck_cli PRIVATE
  compare.cpp diagnose.cpp export.cpp layouts.cpp names.cpp open.cpp optional.cpp reading.cpp replay.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/scripts.cpp)
target_link_libraries(attncheck_cli PRIVATE attncheck_tensor_files)
