# attncheck_add_test(TARGET [KERNEL name] [PROPERTIES name...] [EXCLUDE name...] [REQUIRE_GPU]
#                    [ARGS argument...])
#
# Registers `attncheck verify` on the plugin TARGET with ctest, as one test for each property.
function(attncheck_add_test target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "REQUIRE_GPU" "KERNEL" "PROPERTIES;EXCLUDE;ARGS")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "attncheck_add_test: unknown arguments: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  get_target_property(type ${target} TYPE)
  if(NOT type MATCHES "^(MODULE|SHARED)_LIBRARY$")
    message(FATAL_ERROR "attncheck_add_test: ${target} must be a MODULE or SHARED library")
  endif()

  get_target_property(executable attncheck::attncheck IMPORTED_LOCATION)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${executable}")
  execute_process(COMMAND "${executable}" list --json OUTPUT_VARIABLE catalogue
                  COMMAND_ERROR_IS_FATAL ANY)
  string(JSON count LENGTH "${catalogue}" properties)
  math(EXPR last "${count} - 1")
  set(known "")
  foreach(index RANGE ${last})
    string(JSON name GET "${catalogue}" properties ${index} name)
    list(APPEND known ${name})
  endforeach()
  foreach(name IN LISTS arg_PROPERTIES arg_EXCLUDE)
    if(NOT name IN_LIST known)
      list(JOIN known ", " known)
      message(FATAL_ERROR "attncheck_add_test: unknown property '${name}'; known: ${known}")
    endif()
  endforeach()
  if(NOT arg_PROPERTIES)
    set(arg_PROPERTIES ${known})
    list(REMOVE_ITEM arg_PROPERTIES sanitizer dropout)  # few kernels can run these
  endif()
  list(REMOVE_ITEM arg_PROPERTIES ${arg_EXCLUDE} "")
  if(NOT arg_PROPERTIES)
    message(FATAL_ERROR "attncheck_add_test: no property is left for ${target}")
  endif()

  # The name that a linker would use ends in .so, also where the library has a VERSION.
  set(kernel "$<TARGET_FILE_DIR:${target}>/$<TARGET_FILE_PREFIX:${target}>")
  string(APPEND kernel "$<TARGET_FILE_BASE_NAME:${target}>.so")
  set(prefix ${target})
  if(DEFINED arg_KERNEL)
    string(APPEND kernel ":${arg_KERNEL}")
    string(APPEND prefix ".${arg_KERNEL}")
  endif()
  foreach(property IN LISTS arg_PROPERTIES)
    add_test(NAME ${prefix}.${property}
             COMMAND "${executable}" verify "${kernel}" --property ${property} ${arg_ARGS})
    set_tests_properties(${prefix}.${property} PROPERTIES LABELS attncheck)
    # Exit status 3 has other causes too, and those must fail.
    if(NOT arg_REQUIRE_GPU)
      set_tests_properties(${prefix}.${property} PROPERTIES SKIP_REGULAR_EXPRESSION
        "^error: [^\n]* was to run on a GPU, and this machine has none\n$")
    endif()
  endforeach()
endfunction()
