# The adapter for ggml, which needs none of ggml's files until it runs.
target_sources(attncheck_kernels PRIVATE ggml/adapter.cpp ggml/graph.cpp ggml/library.cpp ggml/mask.cpp)
target_link_libraries(attncheck_kernels PRIVATE ${CMAKE_DL_LIBS})
