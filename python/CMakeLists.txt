# What pip builds: the executable, linked to run on any machine, inside the Python package.
cmake_minimum_required(VERSION 3.22)
project(attncheck_wheel LANGUAGES C CXX)

set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(ATTNCHECK_STATIC ON CACHE BOOL "")
set(ATTNCHECK_UNITY ON CACHE BOOL "")
set(ATTNCHECK_TESTS OFF CACHE BOOL "")
add_subdirectory(.. attncheck)
include(instruction_sets.cmake)
install(TARGETS attncheck RUNTIME DESTINATION attncheck/bin COMPONENT wheel)
