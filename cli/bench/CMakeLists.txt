target_sources(attncheck_cli PRIVATE bench.cpp sweep.cpp table.cpp)
