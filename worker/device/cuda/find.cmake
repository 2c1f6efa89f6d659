# Sets TROUPE_HAS_CUDA and TROUPE_HAS_FUSED_KERNELS, or says what is missing. Included at the top, where a language must
# be enabled.
option(TROUPE_CUDA "Build the CUDA module if the toolkit and NCCL are found" ON)
set(TROUPE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "GPUs to build for; a bare number adds PTX, for later ones")

set(TROUPE_CUDNN_FRONTEND "" CACHE PATH "The folder of NVIDIA's cudnn_frontend.h, which trainer.fused_kernels needs")

function(find_cuda missing)
  if(NOT TROUPE_CUDA)
    set(${missing} "TROUPE_CUDA is off" PARENT_SCOPE)
    return()
  endif()

  find_package(CUDAToolkit 12 QUIET)
  if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cublas)
    set(${missing} "no CUDA toolkit of version 12 or later, with cuBLAS, was found (set CUDAToolkit_ROOT)" PARENT_SCOPE)
    return()
  endif()

  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT}/include ${CUDAToolkit_INCLUDE_DIRS})
  find_library(NCCL_LIBRARY nccl HINTS ${NCCL_ROOT}/lib ${CUDAToolkit_LIBRARY_DIR})
  if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
    set(${missing} "NCCL was not found (set NCCL_ROOT)" PARENT_SCOPE)
  endif()
endfunction()

# Only cuDNN's headers: the module loads the library itself, when a job asks for the fused kernels.
function(find_cudnn missing)
  find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDNN_ROOT}/include ${CUDAToolkit_INCLUDE_DIRS})
  if(NOT CUDNN_INCLUDE_DIR)
    set(${missing} "cuDNN 9 was not found (set CUDNN_ROOT)" PARENT_SCOPE)
  elseif(NOT EXISTS "${TROUPE_CUDNN_FRONTEND}/cudnn_frontend.h")
    set(${missing} "cudnn-frontend was not found (set TROUPE_CUDNN_FRONTEND)" PARENT_SCOPE)
  endif()
endfunction()

find_cuda(cuda_missing)
if(cuda_missing)
  message(NOTICE "troupe: building without GPU support: ${cuda_missing}")
  # Those of an earlier build in this folder would still be loaded, though nothing keeps them up to date.
  file(REMOVE ${PROJECT_BINARY_DIR}/lib/troupe/devices/cuda.so ${PROJECT_BINARY_DIR}/tests/gpu/cuda_sim.so)
else()
  find_package(CUDAToolkit QUIET)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${TROUPE_CUDA_ARCHITECTURES})
  enable_language(CUDA)
  set(TROUPE_HAS_CUDA ON)

  find_cudnn(cudnn_missing)
  if(NOT cudnn_missing)
    set(TROUPE_HAS_FUSED_KERNELS ON)
  elseif(NOT TROUPE_SANITIZE) # which ./dev builds without them, for time
    message(NOTICE "troupe: building without trainer.fused_kernels: ${cudnn_missing}")
  endif()
endif()
