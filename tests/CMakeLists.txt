troupe_library(properties SOURCES fuzz/properties.c USES data)

foreach(reader job array safetensors table)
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

add_executable(troupe-bench bench/actors.c)
target_link_libraries(troupe-bench PRIVATE base troupe_client)
set_target_properties(troupe-bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(troupe-bench troupe counter)

# The command with fault points. It finds the stock plugins through a link.
add_executable(troupe_with_faults ${PROJECT_SOURCE_DIR}/cli/main.c cluster/faults.c cluster/slow_disk.c)
target_link_libraries(troupe_with_faults PRIVATE commands)
target_link_options(troupe_with_faults PRIVATE LINKER:--wrap=collective_run,--wrap=write,--wrap=fsync,--wrap=sync_file_range)
set_target_properties(troupe_with_faults PROPERTIES OUTPUT_NAME troupe RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/bin)
file(CREATE_LINK ../lib ${CMAKE_CURRENT_BINARY_DIR}/lib SYMBOLIC)

pkg_check_modules(cmocka IMPORTED_TARGET cmocka)
if(NOT cmocka_FOUND)
  message(WARNING "cmocka was not found, so the tests are left out")
  return()
endif()

troupe_library(unit SOURCES unit/unit.c USES base PkgConfig::cmocka)

troupe_library(ranks SOURCES unit/ranks.c USES collective unit)
troupe_library(simulation SOURCES unit/simulation.c USES core unit)

add_executable(bench_core bench/core.c)
target_link_libraries(bench_core PRIVATE core)

add_executable(bench_peak bench/peak.c)
target_link_libraries(bench_peak PRIVATE device)
target_compile_options(bench_peak PRIVATE -ffp-contract=fast)

function(unit_test name)
  add_executable(test_${name} unit/test_${name}.c)
  target_link_libraries(test_${name} PRIVATE unit ${ARGN})
  add_test(NAME unit.${name} COMMAND test_${name})
  set_tests_properties(unit.${name} PROPERTIES TIMEOUT 300)
endfunction()

unit_test(abi base)
unit_test(array properties)
unit_test(base)
unit_test(checkpoint_commit scheduler_storage)
unit_test(collective ranks)
unit_test(core simulation)
unit_test(failures simulation)
unit_test(fair_share simulation)
unit_test(histories simulation)
unit_test(limits simulation)
unit_test(device device)
unit_test(engine elastic)
unit_test(job properties)
unit_test(last_output scheduler_state)
unit_test(layout zero)
unit_test(loader loader)
unit_test(recovery_plan elastic)
unit_test(results scheduler_storage)
unit_test(safetensors properties)
unit_test(table properties)
unit_test(transport transport)

target_link_options(test_checkpoint_commit PRIVATE LINKER:--wrap=fsync,--wrap=renameat2)
target_sources(test_engine PRIVATE engine/fake_actor.c engine/faults.c engine/job.c engine/own_loop.c engine/own_model.c)
target_link_options(test_engine PRIVATE LINKER:--wrap=collective_run)
set_tests_properties(unit.engine PROPERTIES TIMEOUT 1200) # with --all, it runs about 2,700 jobs

if(TROUPE_HAS_CUDA)
  add_subdirectory(gpu)
endif()

add_executable(actor_stories cluster/actor_stories.c)
target_link_libraries(actor_stories PRIVATE troupe_client Threads::Threads)

add_executable(own_program cluster/own_program.c engine/own_loop.c engine/own_model.c)
target_link_libraries(own_program PRIVATE elastic actor)
target_link_options(own_program PRIVATE LINKER:--wrap=rendezvous_interrupt)

foreach(name defect faulty gated idle probe tensors toy)
  troupe_plugin(test_${name} cluster/plugins/${name}.c ${CMAKE_CURRENT_BINARY_DIR}/plugins)
endforeach()

function(pytest_test name python)
  # Where bytecode may not be cached, every process would compile all that it imports again.
  set(environment TROUPE_BUILD=${PROJECT_BINARY_DIR} TROUPE_SANITIZE=${TROUPE_SANITIZE} PYTHONDONTWRITEBYTECODE=)
  add_test(NAME ${name} COMMAND ${python} -m pytest -q ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 ENVIRONMENT "${environment}")
endfunction()

# One test for each file of a folder, run by that Python's pytest.
function(pytest_folder folder python)
  file(GLOB files CONFIGURE_DEPENDS ${folder}/test_*.py)
  foreach(file ${files})
    string(REGEX REPLACE ".*/test_(.*)\\.py" "${folder}.\\1" name ${file})
    pytest_test(${name} ${python} ${file})
  endforeach()
endfunction()

set(TROUPE_TEST_PYTHON ${PROJECT_SOURCE_DIR}/build/tools/bin/python
    CACHE FILEPATH "A Python with tests/requirements.txt installed")
set(TROUPE_TORCH_PYTHON "" CACHE FILEPATH "One with tests/requirements-torch.txt, to test the Python package too")
pytest_folder(cluster ${TROUPE_TEST_PYTHON})
if(NOT TROUPE_SANITIZE)
  pytest_folder(tools ${TROUPE_TEST_PYTHON})
endif()
if(TROUPE_TORCH_PYTHON AND NOT TROUPE_SANITIZE)
  # Importing PyTorch takes longer than many of these files, so they share a few processes.
  file(GLOB loop_files CONFIGURE_DEPENDS python/test_loop_*.py)
  file(GLOB trainer_files CONFIGURE_DEPENDS python/test_trainer*.py)
  file(GLOB remote_files CONFIGURE_DEPENDS python/test_remote*.py python/test_tune.py)
  pytest_test(python.loop ${TROUPE_TORCH_PYTHON} ${loop_files})
  pytest_test(python.trainer ${TROUPE_TORCH_PYTHON} ${trainer_files})
  pytest_test(python.remote ${TROUPE_TORCH_PYTHON} ${remote_files})
  pytest_test(python.others ${TROUPE_TORCH_PYTHON} tests/python --ignore-glob=*/test_loop_*.py
              --ignore-glob=*/test_trainer*.py --ignore-glob=*/test_remote*.py --ignore-glob=*/test_tune.py)
  set_tests_properties(python.loop python.remote python.trainer python.others PROPERTIES TIMEOUT 3600) # for --all
endif()

# ctest starts the longest tests first, but on a new machine it must be told which they are. `./dev test` gives
# each core two slots, and a test that keeps a core busy takes both, so that it starves no other test's timeouts.
function(long_tests pattern seconds slots)
  get_property(names DIRECTORY PROPERTY TESTS)
  list(FILTER names INCLUDE REGEX "^(${pattern})$")
  foreach(name ${names})
    set_tests_properties(${name} PROPERTIES COST ${seconds} PROCESSORS ${slots})
  endforeach()
endfunction()

long_tests("python\\..*" 250 2)
long_tests("python\\.remote" 60 2)
long_tests("cluster\\.(cluster|cuda|examples)" 50 2)
long_tests("cluster\\.(chaos|gpt)|unit\\.(engine|histories)" 35 2)
long_tests("cluster\\.(callback_tensors|checkpoint_safety|network|processes|recovery|split_votes|stalls)|unit\\.engine" 30 1)
long_tests("cluster\\.(actors|bad_nodes|dashboard|elastic|half_written|overload|scheduler_io|scheduler_outage)" 15 1)
long_tests("cluster\\.(diagnosis|owners|plugin_tools|requirements|signals|slurm|tables|training|tutorial)" 15 1)
