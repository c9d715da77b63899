# Third-party libraries: the system's where it has them, else a pinned download.
find_package(Threads REQUIRED)
find_package(dlpack CONFIG REQUIRED)
set(Boost_USE_STATIC_LIBS ON)
find_package(Boost CONFIG REQUIRED COMPONENTS context)
find_package(GTest CONFIG REQUIRED)
