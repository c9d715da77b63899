attncheck_embed(attncheck_cli page page/page.html page/page.css page/draw.js page/speed.js page/page.js)

target_sources(attncheck_cli PRIVATE
  command.cpp distinct_failures.cpp figures.cpp html.cpp json.cpp junit.cpp markdown.cpp merge.cpp
  recommendation.cpp sweeps.cpp terminal.cpp tolerance_table.cpp)
