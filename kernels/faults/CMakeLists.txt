# Builds each seeded fault, and each control, as a host plugin from an edited copy of a
# kernel. docs/faults.md says how to add one.

add_custom_target(attncheck_faults)
if(ATTNCHECK_TESTS)
  set_target_properties(attncheck_faults PROPERTIES EXCLUDE_FROM_ALL OFF)
endif()

set(originals_dir ${PROJECT_SOURCE_DIR}/kernels)

# variant(NAME KERNEL FAMILY SOURCE) opens a build of one bundled kernel, which the next calls of
# `edit` make small, and its control. SOURCE defines FAMILY_kernels().
macro(variant name kernel family source)
  set(${name}_definitions ATTNCHECK_SEEDED_KERNEL="${kernel}"
      ATTNCHECK_SEEDED_FAMILY=${family}_kernels ATTNCHECK_SEEDED_SOURCE="kernels/${source}")
  list(APPEND plugins control_${name})
  list(APPEND variants ${name})
  set(control_${name}_variant ${name})
  set(current ${name})
endmacro()

# fault(NAME VARIANT SUMMARY) opens a fault, to which the next calls of `edit` and `caught` belong.
function(fault name variant summary)
  if(NOT variant IN_LIST variants)
    message(FATAL_ERROR "the fault ${name} names the unknown variant ${variant}")
  endif()
  set(current ${name} PARENT_SCOPE)
  set(plugins ${plugins} ${name} PARENT_SCOPE)
  set(${name}_variant ${variant} PARENT_SCOPE)
  set(${name}_entry "\"${name}\", \"${category}\", \"${variant}\", R\"(${summary})\"" PARENT_SCOPE)
endfunction()

# edit(FILE OLD NEW) replaces the one place where FILE, under kernels/, reads OLD.
function(edit file old new)
  set(${current}_edits "${${current}_edits}edit(${file} [=[${old}]=] [=[${new}]=])\n" PARENT_SCOPE)
  set(${current}_files ${${current}_files} ${file} PARENT_SCOPE)
endfunction()

# caught(PROPERTY CASE) stores the shrunk case with which a hunt ended.
function(caught property case)
  set(${current}_entry "${${current}_entry}, \"${property}\", \"${case}\"" PARENT_SCOPE)
endfunction()

function(add_plugin name)
  set(variant ${${name}_variant})
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/${name})
  file(GENERATE OUTPUT ${copy}.cmake CONTENT "${${variant}_edits}${${name}_edits}")
  set(files ${${variant}_files} ${${name}_files})
  list(REMOVE_DUPLICATES files)
  list(TRANSFORM files PREPEND ${originals_dir}/ OUTPUT_VARIABLE originals)
  list(TRANSFORM files PREPEND ${copy}/kernels/ OUTPUT_VARIABLE copies)
  add_custom_command(OUTPUT ${copies}
    COMMAND ${CMAKE_COMMAND} -DFROM=${originals_dir} -DTO=${copy}/kernels -DEDITS=${copy}.cmake
            -P ${CMAKE_CURRENT_SOURCE_DIR}/apply.cmake
    DEPENDS ${originals} ${copy}.cmake apply.cmake
    COMMENT "Seeding ${name}" VERBATIM)
  set_source_files_properties(${copies} PROPERTIES HEADER_FILE_ONLY ON)

  set(target fault_${name})
  add_library(${target} MODULE EXCLUDE_FROM_ALL ${copies})
  attncheck_host_sources(${target} plugin.cpp)
  target_include_directories(${target} BEFORE PRIVATE ${copy})
  target_compile_definitions(${target} PRIVATE ${${variant}_definitions})
  # A copy that is new hides an original, which the compiler's own list of dependencies cannot say.
  string(MD5 hidden "${files}")
  target_compile_definitions(${target} PRIVATE ATTNCHECK_COPIES_${hidden})
  target_compile_options(${target} PRIVATE -w)  # an edit leaves variables unused
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/faults
    CXX_VISIBILITY_PRESET hidden EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(attncheck_faults ${target})
endfunction()

# A family's file defines its variants, and includes its faults with `category` set.
foreach(family flash options decode cosine recurrent chunked scale serving states)
  include(seeded/${family}.cmake)
endforeach()

foreach(name IN LISTS plugins)
  add_plugin(${name})
  if(DEFINED ${name}_entry)
    string(APPEND catalogue "{${${name}_entry}},\n")
    set_property(GLOBAL APPEND PROPERTY ATTNCHECK_FAULTS ${name})
    set_property(GLOBAL PROPERTY ATTNCHECK_CONTROL_OF_${name} control_${${name}_variant})
  endif()
endforeach()
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/generated/seeded_faults.inc CONTENT "${catalogue}")
