# Puts text files into the executable, so that it needs nothing beside it. `#include "NAME.inc"`
# then gives the entries of a map from each file's name to its text.
function(attncheck_embed target name)
  set(entries "")
  foreach(file IN LISTS ARGN)
    file(READ ${file} text)
    cmake_path(GET file FILENAME key)
    string(APPEND entries "{\"${key}\", R\"attncheck_file(${text})attncheck_file\"},\n")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/${name}.inc CONTENT "@entries@" @ONLY)
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR}/generated)
endfunction()
