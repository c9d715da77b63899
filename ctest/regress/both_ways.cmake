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
set(control ${build}/faults/${CONTROL}.so)
if(TIMED)
  # With no second kernel, time is not checked.
  expect(3)
  set(previous --previous ${build}/costly/before_${FAULT}.so)
  file(COPY_FILE ${control} ${build}/costly/before_${FAULT}.so)
else()
  expect(0)
endif()
expect(0 --kernel ${control} ${previous})
expect(1 --kernel ${build}/${FOLDER}/${FAULT}.so ${previous})
