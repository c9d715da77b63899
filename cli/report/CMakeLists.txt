set(page page/page.html page/page.css page/draw.js page/speed.js page/page.js)
add_custom_command(OUTPUT page.cpp DEPENDS embed.cmake ${page}
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/page.cpp -P embed.cmake
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
add_library(attncheck_page OBJECT ${CMAKE_CURRENT_BINARY_DIR}/page.cpp)

target_sources(attncheck_cli PRIVATE
  command.cpp distinct_failures.cpp figures.cpp html.cpp json.cpp junit.cpp markdown.cpp merge.cpp
  recommendation.cpp sweeps.cpp tolerance_table.cpp
  $<TARGET_OBJECTS:attncheck_page>)
