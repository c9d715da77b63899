# What `cmake --install` gives: the executable, the kernel header and find_package(attncheck).
if(SKBUILD)
  return()
endif()
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(ATTNCHECK_INCLUDE_DIR ${CMAKE_INSTALL_INCLUDEDIR}/attncheck)
set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/attncheck)

install(TARGETS attncheck)
install(FILES kernels/attncheck_kernel.h DESTINATION ${ATTNCHECK_INCLUDE_DIR})

# The kernel header needs DLPack's, which a plugin's author may not have.
get_target_property(dlpack_folders dlpack::dlpack INTERFACE_INCLUDE_DIRECTORIES)
find_file(ATTNCHECK_DLPACK_HEADER dlpack/dlpack.h HINTS ${dlpack_folders} REQUIRED)
install(FILES ${ATTNCHECK_DLPACK_HEADER} DESTINATION ${ATTNCHECK_INCLUDE_DIR}/dlpack)

configure_package_config_file(cmake/attncheckConfig.cmake.in package/attncheckConfig.cmake
  INSTALL_DESTINATION ${package_dir} PATH_VARS CMAKE_INSTALL_BINDIR ATTNCHECK_INCLUDE_DIR)
write_basic_package_version_file(package/attncheckConfigVersion.cmake
  COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
install(FILES ${PROJECT_BINARY_DIR}/package/attncheckConfig.cmake
              ${PROJECT_BINARY_DIR}/package/attncheckConfigVersion.cmake
              cmake/attncheckAddTest.cmake cmake/attncheckShareGpus.cmake
        DESTINATION ${package_dir})
