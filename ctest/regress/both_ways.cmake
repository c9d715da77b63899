# Shows that the regression NAME can pass and can fail: it passes on the bundled kernels and on the
# control of its seeded fault, and fails on the fault.
cmake_minimum_required(VERSION 3.22)
if(NOT CONTROL)
  message(FATAL_ERROR "${NAME}.toml needs a line fault = \"...\" that names a seeded fault")
endif()

function(expect wanted)
  execute_process(COMMAND ${ATTNCHECK} regress ${NAME} --device host ${ARGN} RESULT_VARIABLE status)
  if(NOT status STREQUAL wanted)
    message(FATAL_ERROR "${NAME} ${ARGN}: exit status ${status}, not ${wanted}")
  endif()
endfunction()

cmake_path(GET ATTNCHECK PARENT_PATH build)
expect(0)
expect(0 --kernel ${build}/faults/${CONTROL}.so)
expect(1 --kernel ${build}/faults/${FAULT}.so)
