# Code that parses, plans or prints, and has no loop over a tensor's elements. At -O1 it compiles in
# two thirds of the time.

# attncheck_cold_code(TARGET REGEX) names the sources of TARGET whose path matches.
function(attncheck_cold_code target regex)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE path)
    if(path MATCHES "${regex}")
      set_property(SOURCE ${source} TARGET_DIRECTORY ${target}
                   APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
    endif()
  endforeach()
endfunction()

attncheck_cold_code(attncheck_fixtures "signature_json")
attncheck_cold_code(attncheck_reference "signature")
attncheck_cold_code(attncheck_runner "^runner/(results|variants)/")
attncheck_cold_code(attncheck_cli "^cli/([^/]*$|bench|common|gate|regress|report)")
attncheck_cold_code(attncheck "^cli/")
