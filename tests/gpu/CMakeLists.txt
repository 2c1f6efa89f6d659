# The CUDA module's own sources, over the simulation. It takes only headers from the toolkit.
set(sim_sources
  sim/cublas.cc sim/devices.cc sim/faults.cc sim/grid.cc sim/memory.cc sim/nccl.cc sim/nccl_kernels.cc sim/runtime.cc)
add_library(cuda_sim MODULE
  ${cuda_host_sources} ${cuda_kernel_sources} ${sim_sources} ${PROJECT_SOURCE_DIR}/worker/collective/shm/segment.c)
# Kernels change stacks behind AddressSanitizer's back. Their memory has guard pages instead.
set_source_files_properties(${cuda_kernel_sources} sim/grid.cc PROPERTIES COMPILE_FLAGS -fno-sanitize=address)
# A GPU faults on a vector that is not aligned, which a CPU may forgive.
set(checks_alignment -fsanitize=alignment -fsanitize-undefined-trap-on-error)
set_source_files_properties(${cuda_kernel_sources} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-include;${CMAKE_CURRENT_SOURCE_DIR}/sim/kernel_prelude.h;-fno-strict-aliasing;${checks_alignment}")
target_include_directories(cuda_sim SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
target_compile_definitions(cuda_sim PRIVATE MIN_ARCHITECTURE=80)
target_link_libraries(cuda_sim PRIVATE base)
set_target_properties(cuda_sim PROPERTIES PREFIX "")
if(TROUPE_HAS_FUSED_KERNELS) # the module then loads itself as cuDNN
  target_sources(cuda_sim PRIVATE sim/cublaslt.cc sim/cudnn.cc sim/cudnn_graph.cc)
  target_include_directories(cuda_sim SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
  target_link_libraries(cuda_sim PRIVATE sdpa)
  target_compile_definitions(cuda_sim PRIVATE CUDNN_LIBRARY="$<TARGET_FILE:cuda_sim>")
endif()

# These two go in the GPU bundle, so they lie beside troupe, and find the module as it does.
foreach(program test_kernels bench_update)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE device unit)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endforeach()
target_sources(test_kernels PRIVATE test_fused.c twins.c)

add_executable(test_nccl test_nccl.c)
target_link_libraries(test_nccl PRIVATE ranks)

add_test(NAME gpu.kernels COMMAND test_kernels)
add_test(NAME gpu.collective COMMAND test_collective cuda)
add_test(NAME gpu.nccl COMMAND test_nccl)
set_tests_properties(gpu.kernels gpu.collective gpu.nccl PROPERTIES
  TIMEOUT 300 ENVIRONMENT "TROUPE_CUDA_MODULE=$<TARGET_FILE:cuda_sim>;CUDA_VISIBLE_DEVICES=0;NCCL_SOCKET_IFNAME=lo")
