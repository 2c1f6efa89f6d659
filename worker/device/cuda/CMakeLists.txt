# The CUDA module: the device and NCCL. tests/gpu builds the same sources over its simulation.
set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(cuda_host_sources ${here}/copy_stream.c ${here}/cuda.c ${here}/memory.c ${here}/module.c ${here}/products.c
    ${here}/status.c ${PROJECT_SOURCE_DIR}/worker/collective/nccl/nccl.c
    ${PROJECT_SOURCE_DIR}/worker/collective/nccl/communicator.c
    CACHE INTERNAL "")
set(cuda_kernel_sources ${here}/layers.cu ${here}/sequence.cu ${here}/update.cu CACHE INTERNAL "")

if(TROUPE_HAS_FUSED_KERNELS)
  set(cuda_host_sources ${cuda_host_sources} ${here}/fused_attention.c ${here}/fused_products.c ${here}/fusion.c
      CACHE INTERNAL "")
  set(cuda_kernel_sources ${cuda_kernel_sources} ${here}/fused_rows.cu ${here}/fused_tokens.cu CACHE INTERNAL "")

  # The frontend is 75,000 lines of headers that mostly run once for each shape, so they are built once for both
  # modules, and not optimised.
  add_library(sdpa STATIC sdpa.cc)
  target_link_libraries(sdpa PRIVATE base ${CMAKE_DL_LIBS})
  target_include_directories(sdpa SYSTEM PRIVATE ${TROUPE_CUDNN_FRONTEND} ${CUDNN_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(sdpa PRIVATE NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_compile_options(sdpa PRIVATE -O0 -g0)
  # The standard library's templates would otherwise be exported, which makes the module slow to load.
  target_link_options(sdpa INTERFACE LINKER:--exclude-libs,$<TARGET_FILE_NAME:sdpa>,--gc-sections)
endif()

add_library(cuda_module MODULE ${cuda_host_sources} ${cuda_kernel_sources})
target_include_directories(cuda_module SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_link_libraries(cuda_module PRIVATE base m CUDA::cudart_static CUDA::cublas ${NCCL_LIBRARY})
if(TROUPE_HAS_FUSED_KERNELS)
  target_link_libraries(cuda_module PRIVATE sdpa CUDA::cublasLt)
  target_compile_definitions(cuda_module PRIVATE $<$<COMPILE_LANGUAGE:C>:CUDNN_LIBRARY="libcudnn.so.9">)
endif()
string(REGEX MATCHALL "[0-9]+" architectures "${TROUPE_CUDA_ARCHITECTURES};999")
list(SORT architectures COMPARE NATURAL)
list(GET architectures 0 least)
target_compile_definitions(cuda_module PRIVATE MIN_ARCHITECTURE=$<IF:$<EQUAL:${least},999>,0,${least}>)
# An element must get the same bits on the vector path and off it, whatever the compiler would contract.
set_source_files_properties(update.cu PROPERTIES COMPILE_OPTIONS -fmad=false)
if(NOT TROUPE_SANITIZE) # clang leaves its runtime to the program
  target_link_options(cuda_module PRIVATE LINKER:--no-undefined)
endif()
if(TROUPE_WERROR)
  target_compile_options(cuda_module PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
endif()
set_target_properties(cuda_module PROPERTIES
  PREFIX "" OUTPUT_NAME cuda LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/troupe/devices
  BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR} CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden CUDA_ARCHITECTURES "${TROUPE_CUDA_ARCHITECTURES}")
add_dependencies(stock_plugins cuda_module)
