# The installed tree, and Debian packages of it. Nothing in it names its prefix, so it can be moved: the command
# finds lib/troupe and share/troupe from its own place.
include(CMakePackageConfigHelpers)
set(here ${CMAKE_CURRENT_LIST_DIR})
set(share ${PROJECT_BINARY_DIR}/share)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME main)

add_custom_command(
  OUTPUT ${share}/troupe.1.gz ${share}/completion
  COMMAND troupe _manual > ${share}/troupe.1
  COMMAND gzip -9nf ${share}/troupe.1
  COMMAND troupe _completion > ${share}/completion
  DEPENDS troupe)
add_custom_target(installed ALL DEPENDS troupe_client ${share}/troupe.1.gz ${share}/completion)

install(TARGETS troupe DESTINATION bin)
install(TARGETS python_engine python_remote DESTINATION lib/troupe)
install(DIRECTORY ${PROJECT_BINARY_DIR}/lib/troupe/callbacks ${PROJECT_BINARY_DIR}/lib/troupe/models
        ${PROJECT_BINARY_DIR}/lib/troupe/testing DESTINATION lib/troupe)
install(DIRECTORY include/troupe DESTINATION include)
install(DIRECTORY plugins/template DESTINATION share/troupe)
install(DIRECTORY docs examples DESTINATION share/doc/troupe USE_SOURCE_PERMISSIONS
        REGEX "/(__pycache__|runs|CMakeLists.txt)$|\\.(npy|pixels|safetensors)$" EXCLUDE)
install(FILES README.md LICENSE DESTINATION share/doc/troupe)
install(FILES ${share}/troupe.1.gz DESTINATION share/man/man1)
install(FILES ${share}/completion DESTINATION share/bash-completion/completions RENAME troupe)
if(TROUPE_HAS_CUDA)
  if(TROUPE_FOR_WHEEL) # PyTorch's libraries come first. From CUDA 13 on, most of them share a folder.
    set(pip_libraries cu${CUDAToolkit_VERSION_MAJOR} cublas cuda_nvrtc cuda_runtime cudnn nccl)
    list(TRANSFORM pip_libraries REPLACE ".+" "$ORIGIN/../../../../../nvidia/\\0/lib")
  endif()
  set_property(TARGET cuda_module PROPERTY INSTALL_RPATH ${pip_libraries} ${CUDAToolkit_LIBRARY_DIR})
  install(TARGETS cuda_module DESTINATION lib/troupe/devices COMPONENT cuda)
endif()

# troupe::client is for <troupe/cluster.h>. troupe::plugin has only the headers.
add_library(troupe_headers INTERFACE)
set_target_properties(troupe_headers PROPERTIES EXPORT_NAME plugin)
set_target_properties(troupe_client PROPERTIES EXPORT_NAME client)
install(TARGETS troupe_client troupe_headers EXPORT troupe LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(EXPORT troupe NAMESPACE troupe:: FILE troupeConfig.cmake DESTINATION lib/cmake/troupe)
write_basic_package_version_file(${share}/troupeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${share}/troupeConfigVersion.cmake DESTINATION lib/cmake/troupe)
configure_file(${here}/troupe.pc.in ${share}/troupe.pc @ONLY)
install(FILES ${share}/troupe.pc DESTINATION lib/pkgconfig)

# The CUDA module is a package of its own, since Debian has no name for the libraries that it needs.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The troupe project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "elastic training with a partitioned optimizer")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_MAIN_PACKAGE_NAME troupe)
set(CPACK_DEBIAN_MAIN_DESCRIPTION "The troupe command, its stock plugins, its headers and its client library.")
set(CPACK_DEBIAN_MAIN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_MAIN_PACKAGE_SUGGESTS "dataset-fashion-mnist, gcc, make, troupe-cuda")
set(CPACK_DEBIAN_CUDA_DESCRIPTION "The CUDA device. It needs cuBLAS ${CUDAToolkit_VERSION_MAJOR} and NCCL.")
set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "troupe (= ${PROJECT_VERSION})")
include(CPack)
