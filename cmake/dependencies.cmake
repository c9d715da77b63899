# Third-party libraries: the system's where it has them, else a pinned download.
include(FetchContent)

# Downloads the library unless find_package has provided TARGET. With HEADERS, only that folder is
# used and the library's own build is left out.
function(attncheck_require name)
  cmake_parse_arguments(arg "" "TARGET;GITHUB;TAG;HEADERS;URL" "" ${ARGN})
  if(TARGET ${arg_TARGET})
    return()
  endif()
  if(arg_GITHUB)
    set(arg_URL https://github.com/${arg_GITHUB}.git)
  endif()
  if(arg_HEADERS)
    set(skip_build SOURCE_SUBDIR none)
  endif()
  message(STATUS "${name} is not installed: downloading ${arg_TAG}")
  FetchContent_Declare(${name} GIT_REPOSITORY ${arg_URL} GIT_TAG ${arg_TAG} GIT_SUBMODULES ""
                       ${skip_build})
  FetchContent_MakeAvailable(${name})
  if(arg_HEADERS)
    FetchContent_GetProperties(${name} SOURCE_DIR source)
    add_library(${arg_TARGET} INTERFACE IMPORTED GLOBAL)
    target_include_directories(${arg_TARGET} INTERFACE ${source}/${arg_HEADERS})
  endif()
endfunction()

find_package(Threads REQUIRED)

find_package(dlpack CONFIG QUIET)
attncheck_require(dlpack TARGET dlpack::dlpack GITHUB dmlc/dlpack TAG v0.8 HEADERS include)

find_package(Eigen3 CONFIG QUIET)
attncheck_require(eigen TARGET Eigen3::Eigen URL https://gitlab.com/libeigen/eigen.git TAG 3.4.0
                  HEADERS .)

find_package(CLI11 CONFIG QUIET)
attncheck_require(cli11 TARGET CLI11::CLI11 GITHUB CLIUtils/CLI11 TAG v2.1.2 HEADERS include)

find_package(nlohmann_json CONFIG QUIET)
attncheck_require(json TARGET nlohmann_json::nlohmann_json GITHUB nlohmann/json TAG v3.11.2
                  HEADERS include)

find_path(RANDOM123_INCLUDE_DIR Random123/philox.h)
if(RANDOM123_INCLUDE_DIR)
  add_library(Random123::Random123 INTERFACE IMPORTED)
  target_include_directories(Random123::Random123 INTERFACE ${RANDOM123_INCLUDE_DIR})
endif()
attncheck_require(random123 TARGET Random123::Random123 GITHUB DEShawResearch/random123 TAG v1.14.0
                  HEADERS include)

# Debian's librapidcheck.a is not position-independent: only executables may link it.
find_package(rapidcheck CONFIG QUIET)
attncheck_require(rapidcheck TARGET rapidcheck GITHUB emil-e/rapidcheck TAG ff6af6f)

# Debian builds spdlog and fmt as shared libraries, so a static build takes their headers alone.
add_library(attncheck_format INTERFACE)
add_library(attncheck_log INTERFACE)
find_package(fmt CONFIG QUIET)
attncheck_require(fmt TARGET fmt::fmt GITHUB fmtlib/fmt TAG 9.1.0)
find_package(spdlog CONFIG QUIET)
attncheck_require(spdlog TARGET spdlog::spdlog GITHUB gabime/spdlog TAG v1.10.0 HEADERS include)
if(ATTNCHECK_STATIC)
  get_target_property(spdlog_headers spdlog::spdlog INTERFACE_INCLUDE_DIRECTORIES)
  target_link_libraries(attncheck_format INTERFACE fmt::fmt-header-only)
  add_library(attncheck_spdlog STATIC cmake/spdlog.cpp)
  target_include_directories(attncheck_spdlog SYSTEM PUBLIC ${spdlog_headers})
  target_compile_definitions(attncheck_spdlog PUBLIC SPDLOG_COMPILED_LIB SPDLOG_FMT_EXTERNAL)
  target_compile_options(attncheck_spdlog PRIVATE -O1)
  target_link_libraries(attncheck_spdlog PUBLIC attncheck_format)
  target_link_libraries(attncheck_log INTERFACE attncheck_spdlog)
  # libgcc stays shared: exceptions cross between objects, which must have one unwinder.
  add_link_options(-static-libstdc++)
else()
  target_link_libraries(attncheck_format INTERFACE fmt::fmt)
  target_link_libraries(attncheck_log INTERFACE spdlog::spdlog)
endif()
target_compile_definitions(attncheck_log INTERFACE SPDLOG_FMT_EXTERNAL)
target_link_libraries(attncheck_log INTERFACE attncheck_format)

# Header-only in either build: its shared library is built with other settings on each system.
find_path(TOMLPLUSPLUS_INCLUDE_DIR toml++/toml.h)
if(TOMLPLUSPLUS_INCLUDE_DIR)
  add_library(tomlplusplus::headers INTERFACE IMPORTED)
  target_include_directories(tomlplusplus::headers INTERFACE ${TOMLPLUSPLUS_INCLUDE_DIR})
endif()
attncheck_require(tomlplusplus TARGET tomlplusplus::headers GITHUB marzer/tomlplusplus TAG v3.3.0
                  HEADERS include)

set(Boost_USE_STATIC_LIBS ON)
find_package(Boost CONFIG QUIET COMPONENTS context)
if(NOT TARGET Boost::context)
  set(BOOST_INCLUDE_LIBRARIES context)
  FetchContent_Declare(Boost
    URL https://github.com/boostorg/boost/releases/download/boost-1.84.0/boost-1.84.0.tar.xz)
  FetchContent_MakeAvailable(Boost)
endif()

if(ATTNCHECK_TESTS)
  find_package(GTest CONFIG QUIET)
  set(INSTALL_GTEST OFF)
  attncheck_require(googletest TARGET GTest::gmock_main GITHUB google/googletest TAG release-1.12.1)
endif()
