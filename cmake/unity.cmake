# A unity build: many sources in one run of the compiler, which then reads the headers and
# instantiates their templates once. That takes about a third of the time.
#
# In one run, a source would see the names in the unnamed namespaces of the others, and a call could
# silently reach another overload. So two sources share a run only if neither declares or includes a
# private name of the other, and the later one calls none. Declarations are found by their place in
# the text, which clang-format fixes.

set(ATTNCHECK_MOST_JOINED 16)  # sources in one run, which then needs about 1.5 GB

# The names that TEXT declares at namespace scope, where a declaration starts in the first column.
function(attncheck_declared_names result text)
  string(REGEX MATCHALL "\n[A-Za-z[][^\n={$]*[={$]?" lines "${text}")
  string(REGEX REPLACE "\\[[^]\n]*\\]+|decltype\\([^)\n]*\\)| final" "" lines "${lines}")
  foreach(depth RANGE 3)
    string(REGEX REPLACE "<[^<>\n]*>" "" lines "${lines}")
  endforeach()
  string(REGEX REPLACE "( : |[(={$])[^\n]*" "@" lines "${lines}")
  string(REGEX MATCHALL "[A-Za-z_0-9]+ *@" names "${lines}")
  list(TRANSFORM names REPLACE " *@" "")
  list(REMOVE_ITEM names namespace static_assert)
  set(${result} ${names} PARENT_SCOPE)
endfunction()

# The text of FILE without comments and strings. `$` stands for `;`, which would split it in CMake.
function(attncheck_read_code result file)
  file(READ ${file} text)
  string(REGEX REPLACE "[@`$]" "" text "${text}")
  string(REPLACE "\nnamespace {\n" "\n@\n" text "${text}")
  string(REPLACE "\n}  // namespace\n" "\n`\n" text "${text}")
  string(REGEX REPLACE "'\\\\?\"'|\"([^\"\\\n]|\\\\.)*\"|//[^\n]*" "" text "${text}")
  string(REPLACE ";" "$" text "${text}")
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

# The names that FILE gets from the project's headers, which it includes by their path under ROOT.
function(attncheck_included_names result root file)
  set(all "")
  file(STRINGS ${file} headers REGEX "^#include \".*\\.hpp\"")
  list(TRANSFORM headers REPLACE "^#include \"([^\"]*)\".*" "${root}/\\1")
  foreach(header IN LISTS headers)
    get_property(known GLOBAL PROPERTY "names in ${header}" SET)
    if(NOT known AND EXISTS ${header})
      attncheck_read_code(text ${header})
      attncheck_declared_names(own "${text}")
      attncheck_included_names(included ${root} ${header})
      set_property(GLOBAL PROPERTY "names in ${header}" "${own};${included}")
    endif()
    get_property(names GLOBAL PROPERTY "names in ${header}")
    list(APPEND all ${names})
  endforeach()
  list(REMOVE_DUPLICATES all)
  set(${result} ${all} PARENT_SCOPE)
endfunction()

# attncheck_group_sources(RESULT ROOT SOURCE...) gives each source the number of its group. Sources
# of one group can be compiled together, in their order.
function(attncheck_group_sources result root)
  set(numbers "")
  set(groups 0)
  foreach(source IN LISTS ARGN)
    attncheck_read_code(text ${source})
    string(REGEX MATCHALL "@[^`]*" unnamed "${text}")
    # Many files have these aliases, and they mean the same in each.
    string(REGEX REPLACE
           "\n[^\n]* (nlohmann::json|= std::filesystem|= std::vector<std::string>)\\$" ""
           unnamed "${unnamed}")
    attncheck_declared_names(private "${unnamed}")
    attncheck_included_names(included ${root} ${source})
    attncheck_declared_names(declared "${text}")
    # What it calls may also be a function of the C library.
    string(REGEX REPLACE "(\\.|->|std::)[A-Za-z_0-9]+" "" unqualified "${text}")
    string(REGEX MATCHALL "[A-Za-z_0-9]+\\(" mentioned "${unqualified}")
    list(TRANSFORM mentioned REPLACE "\\(" "")
    list(APPEND mentioned ${declared} ${included})
    list(REMOVE_DUPLICATES mentioned)

    # Joins the first group that has no name in common with it, or else opens a new one.
    foreach(group RANGE ${groups})
      set(number ${group})
      set(apart ${private_${group}})
      list(REMOVE_ITEM apart ${mentioned} "")
      set(own ${private})
      list(REMOVE_ITEM own ${visible_${group}} "")
      list(LENGTH members_${group} size)
      if("${apart}/${own}" STREQUAL "${private_${group}}/${private}" AND NOT closed_${group}
         AND size LESS ATTNCHECK_MOST_JOINED)
        break()
      endif()
    endforeach()
    if(number EQUAL groups)
      math(EXPR groups "${groups} + 1")
    endif()
    list(APPEND numbers ${number})
    list(APPEND members_${number} ${source})
    list(APPEND private_${number} ${private})
    list(APPEND visible_${number} ${declared} ${included})
    # These act on later code that does not name them, so no source may follow.
    if(text MATCHES "\n(using namespace|using enum|static |#define)"
       OR unnamed MATCHES "\n(enum [^c]|[^ \n][^\n(]* operator[^a-z_])")
      set(closed_${number} ON)
    endif()
  endforeach()
  set(${result} ${numbers} PARENT_SCOPE)
endfunction()

# Replaces TARGET's C++ sources with files that each include a group of them. CMake's own unity
# build would leave out every source that has compile options of its own.
function(attncheck_join_sources target)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  set(kinds "")  # one for each set of options
  set(others "")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
    if(NOT source MATCHES "\\.cpp$")
      list(APPEND others ${source})
      continue()
    endif()
    get_property(options SOURCE ${source} TARGET_DIRECTORY ${target} PROPERTY COMPILE_OPTIONS)
    string(MD5 kind "${options}")
    string(SUBSTRING ${kind} 0 6 kind)
    list(APPEND kinds ${kind})
    list(APPEND sources_${kind} ${source})
    set(options_${kind} "${options}")
    # An edit can bring a new name.
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  endforeach()
  list(REMOVE_DUPLICATES kinds)

  set_property(TARGET ${target} PROPERTY SOURCES "${others}")
  foreach(kind IN LISTS kinds)
    attncheck_group_sources(numbers ${PROJECT_SOURCE_DIR} ${sources_${kind}})
    foreach(source number IN ZIP_LISTS sources_${kind} numbers)
      cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
      string(APPEND text_${kind}_${number} "#include \"${source}\"\n")
    endforeach()
    list(REMOVE_DUPLICATES numbers)
    foreach(number IN LISTS numbers)
      set(joined ${PROJECT_BINARY_DIR}/joined/${target}_${kind}_${number}.cpp)
      file(CONFIGURE OUTPUT ${joined} CONTENT "${text_${kind}_${number}}")
      target_sources(${target} PRIVATE ${joined})
      set_property(SOURCE ${joined} TARGET_DIRECTORY ${target}
                   PROPERTY COMPILE_OPTIONS "${options_${kind}}")
    endforeach()
  endforeach()
  # GCC takes an included source for a header, which should not have private types.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()
