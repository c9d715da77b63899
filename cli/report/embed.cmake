# Puts the page's style and scripts into its template, and writes that to OUTPUT as a C++ string.
file(READ page/page.html page)
foreach(part page.css draw.js speed.js page.js)
  file(READ page/${part} text)
  string(REPLACE "/* ${part} */" "${text}" page "${page}")
endforeach()
file(WRITE ${OUTPUT}
  "namespace attncheck {\nconst char* page_template() { return R\"PAGE(${page})PAGE\"; }\n}\n")
