set(ATTNCHECK_TEST_PYTHON "" CACHE FILEPATH "A Python that has python/requirements-test.txt")
if(NOT ATTNCHECK_TEST_PYTHON)
  message(STATUS "ATTNCHECK_TEST_PYTHON is not set: ctest lists the Python tests as disabled")
endif()

function(attncheck_pytest name path)
  # Many images forbid Python to keep bytecode. Each of hundreds of workers would compile PyTorch.
  set(environment PYTHONDONTWRITEBYTECODE= PYTHONPATH=${PROJECT_SOURCE_DIR}/python
                  ATTNCHECK_EXECUTABLE=$<TARGET_FILE:attncheck>)
  add_test(NAME Python.${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
           COMMAND "${ATTNCHECK_TEST_PYTHON}" -m pytest -q -rs -p no:cacheprovider ${path})
  set_tests_properties(Python.${name} PROPERTIES LABELS host ENVIRONMENT "${environment}")
  if(NOT ATTNCHECK_TEST_PYTHON)
    set_tests_properties(Python.${name} PROPERTIES DISABLED ON)
  endif()
endfunction()

attncheck_pytest(structure ctest/structure/test_structure.py)
file(GLOB files CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS files)
  string(REGEX REPLACE ".*/test_(.*)\\.py" "\\1" name ${file})
  attncheck_pytest(${name} ${file})
endforeach()
# It builds the executable anew, so it starts first.
set_tests_properties(Python.installed PROPERTIES COST 1000 TIMEOUT 3600)
