troupe_library(properties SOURCES fuzz/properties.c USES data)

foreach(reader job array safetensors)
  # An object in every build, so that it cannot rot; a program only where libFuzzer is linked.
  add_library(fuzz_${reader}_entry OBJECT fuzz/entry.c)
  target_compile_definitions(fuzz_${reader}_entry PRIVATE PROPERTY=${reader}_holds)
  target_link_libraries(fuzz_${reader}_entry PUBLIC properties)
  if(TROUPE_FUZZ)
    add_executable(fuzz_${reader})
    target_link_libraries(fuzz_${reader} PRIVATE fuzz_${reader}_entry -fsanitize=fuzzer)
    list(APPEND fuzzers fuzz_${reader})
  endif()
endforeach()
add_custom_target(fuzzers DEPENDS ${fuzzers})

pkg_check_modules(cmocka IMPORTED_TARGET cmocka)
if(NOT cmocka_FOUND)
  message(WARNING "cmocka was not found, so the tests are left out")
  return()
endif()

troupe_library(unit SOURCES unit/unit.c USES base PkgConfig::cmocka)

function(unit_test name)
  add_executable(test_${name} unit/test_${name}.c)
  target_link_libraries(test_${name} PRIVATE unit ${ARGN})
  add_test(NAME unit.${name} COMMAND test_${name})
  set_tests_properties(unit.${name} PROPERTIES TIMEOUT 300)
endfunction()

unit_test(array properties)
unit_test(base)
unit_test(collective collective)
unit_test(core core)
unit_test(device device)
unit_test(job properties)
unit_test(layout train)
unit_test(loader loader)
unit_test(safetensors properties)
unit_test(transport transport)

if(TROUPE_HAS_CUDA)
  add_subdirectory(gpu)
endif()

foreach(name gated probe)
  troupe_plugin(test_${name} cluster/plugins/${name}.c ${CMAKE_CURRENT_BINARY_DIR}/plugins)
endforeach()

set(TROUPE_TEST_PYTHON ${PROJECT_SOURCE_DIR}/build/tools/bin/python
    CACHE FILEPATH "A Python with tests/requirements.txt installed")
file(GLOB cluster_tests CONFIGURE_DEPENDS cluster/test_*.py)
foreach(file ${cluster_tests})
  string(REGEX REPLACE ".*/test_(.*)\\.py" "cluster.\\1" name ${file})
  add_test(NAME ${name} COMMAND ${TROUPE_TEST_PYTHON} -B -m pytest -q ${file} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES
    TIMEOUT 900 ENVIRONMENT "TROUPE_BUILD=${PROJECT_BINARY_DIR};TROUPE_SANITIZE=${TROUPE_SANITIZE}")
endforeach()
