# Builds each seeded fault, and each control, as a host plugin from an edited copy of the flash
# kernel. docs/faults.md says how to add one.

add_custom_target(attncheck_faults)
if(ATTNCHECK_TESTS)
  set_target_properties(attncheck_faults PROPERTIES EXCLUDE_FROM_ALL OFF)
endif()

set(originals_dir ${PROJECT_SOURCE_DIR}/kernels)
file(GLOB_RECURSE originals CONFIGURE_DEPENDS ${originals_dir}/device/* ${originals_dir}/softmax/*)

# variant(NAME KERNEL TYPE DTYPE HEAD_DIM): one instantiation of a flash kernel, and its control.
macro(variant name kernel type dtype head_dim)
  set(${name}_kernel ${kernel})
  list(APPEND plugins control_${name})
  list(APPEND variants ${name})
  set(control_${name}_variant ${name})
  set(current ${name})
  edit(softmax/flash.cu "Types<Half, Bfloat16>, HeadDims<32, 64, 128, 256>"
                        "Types<${type}>, HeadDims<${head_dim}>")
  edit(softmax/flash.cu "dtype=fp16,bf16 d<=256 dv<=256"
                        "dtype=${dtype} d<=${head_dim} dv<=${head_dim}")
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
endfunction()

# caught(PROPERTY CASE) stores the shrunk case with which a hunt ended.
function(caught property case)
  set(${current}_entry "${${current}_entry}, \"${property}\", \"${case}\"" PARENT_SCOPE)
endfunction()

function(add_plugin name)
  set(variant ${${name}_variant})
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/${name})
  file(GENERATE OUTPUT ${copy}.cmake CONTENT "${${variant}_edits}${${name}_edits}")
  string(REPLACE ${originals_dir} ${copy}/kernels copies "${originals}")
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
  target_compile_definitions(${target} PRIVATE ATTNCHECK_SEEDED_KERNEL=${${variant}_kernel}_kernel)
  target_compile_options(${target} PRIVATE -w)  # an edit leaves variables unused
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/faults
    CXX_VISIBILITY_PRESET hidden EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(attncheck_faults ${target})
endfunction()

variant(fp16 flash Half fp16 128)
variant(bf16 flash Bfloat16 bf16 128)
variant(wide flash Half fp16 256)
variant(ordered flash_deterministic Bfloat16 bf16 128)

foreach(category indexing masks tails scaling precision memory synchronisation gradients dtypes)
  include(seeded/${category}.cmake)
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
