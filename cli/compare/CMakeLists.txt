# The executable carries these Python sources, so that it needs no package beside it.
set(scripts ${PROJECT_SOURCE_DIR}/python/attncheck/_tensor_files.py ${CMAKE_CURRENT_SOURCE_DIR}/script.py.in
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

set(spellings ${PROJECT_SOURCE_DIR}/python/attncheck/spellings.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${spellings})
file(READ ${spellings} text)
file(CONFIGURE OUTPUT spellings.cpp @ONLY CONTENT [[
#include "cli/compare/spellings.hpp"
#include <nlohmann/json.hpp>
const attncheck::LibrarySpellings& attncheck::library_spellings() {
  static const auto file = nlohmann::json::parse(R"json(@text@)json");
  static const LibrarySpellings all{file.at("aliases"), file.at("tuples"), file.at("true_means")};
  return all;
}
]])

target_sources(attncheck_cli PRIVATE
  compare.cpp diagnose.cpp layouts.cpp names.cpp open_files.cpp optional_tensors.cpp options.cpp
  other_entries.cpp overflow.cpp replay.cpp saved_call.cpp seal.cpp write_dump.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/scripts.cpp ${CMAKE_CURRENT_BINARY_DIR}/spellings.cpp)
target_link_libraries(attncheck_cli PRIVATE attncheck_tensor_files)
