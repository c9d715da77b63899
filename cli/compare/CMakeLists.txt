attncheck_embed(attncheck_cli scripts script.py.in softmax_attention.py.in)
attncheck_embed(attncheck_cli unpacker ${PROJECT_SOURCE_DIR}/python/attncheck/_tensor_files.py)
attncheck_embed(attncheck_cli spellings ${PROJECT_SOURCE_DIR}/python/attncheck/spellings.json)

target_sources(attncheck_cli PRIVATE
  appended.cpp compare.cpp diagnose.cpp judge_outputs.cpp layouts.cpp names.cpp open_files.cpp
  optional_tensors.cpp options.cpp other_entries.cpp overflow.cpp replay.cpp saved_call.cpp seal.cpp
  watch.cpp write_dump.cpp)
target_link_libraries(attncheck_cli PRIVATE attncheck_tensor_files)
