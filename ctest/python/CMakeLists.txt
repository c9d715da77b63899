set(ATTNCHECK_TEST_PYTHON "" CACHE FILEPATH "A Python that has python/requirements-test.txt")
if(NOT ATTNCHECK_TEST_PYTHON)
  message(STATUS "ATTNCHECK_TEST_PYTHON is not set: ctest lists the Python tests as disabled")
endif()

function(attncheck_pytest name path)
  add_test(NAME Python.${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
           COMMAND "${ATTNCHECK_TEST_PYTHON}" -m pytest -q -rs -p no:cacheprovider ${path})
  set_tests_properties(Python.${name} PROPERTIES LABELS host ENVIRONMENT
    "PYTHONPATH=${PROJECT_SOURCE_DIR}/python;ATTNCHECK_EXECUTABLE=$<TARGET_FILE:attncheck>")
  if(NOT ATTNCHECK_TEST_PYTHON)
    set_tests_properties(Python.${name} PROPERTIES DISABLED ON)
  endif()
endfunction()

attncheck_pytest(Functions ctest/python/test_functions.py)
attncheck_pytest(Options ctest/python/test_options.py)
attncheck_pytest(Shipping ctest/python/test_shipping.py)
attncheck_pytest(Frameworks ctest/python/test_frameworks.py)
attncheck_pytest(Bench ctest/python/test_bench.py)
attncheck_pytest(Tensors ctest/python/test_tensors.py)
attncheck_pytest(Compare ctest/python/test_compare.py)
attncheck_pytest(CompareOptions ctest/python/test_compare_options.py)
attncheck_pytest(CompareEntries ctest/python/test_compare_entries.py)
attncheck_pytest(CompareCleanup ctest/python/test_compare_cleanup.py)
attncheck_pytest(Campaign ctest/python/test_campaign.py)
# It builds the executable anew, so it starts first.
attncheck_pytest(Installed ctest/python/test_installed.py)
set_tests_properties(Python.Installed PROPERTIES COST 1000 TIMEOUT 3600)
