# Finds nvcc and the CUDA headers. Sets CTXBROKER_NVCC, CTXBROKER_CUDA_ROOT and
# CTXBROKER_CUDA_ARCHITECTURES, and adds the target ctxbroker_cuda_headers.
#
# CMake's own CUDA language is not used: only device images are compiled, nothing links to the
# toolkit, and NVIDIA's wheels do not have the layout that CMake expects.
include_guard(GLOBAL)

find_program(CTXBROKER_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin
             PATHS /usr/local/cuda)
if(NOT CTXBROKER_NVCC)
  message(FATAL_ERROR "nvcc is missing. Install the CUDA Toolkit, or set CTXBROKER_NVCC.")
endif()
file(REAL_PATH ${CTXBROKER_NVCC} _nvcc)
get_filename_component(_root ${_nvcc}/../.. ABSOLUTE)
set(CTXBROKER_CUDA_ROOT ${_root} CACHE INTERNAL "")

add_library(ctxbroker_cuda_headers INTERFACE IMPORTED GLOBAL)
target_include_directories(ctxbroker_cuda_headers INTERFACE ${CTXBROKER_CUDA_ROOT}/include)

if(NOT CTXBROKER_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE _found RESULT_VARIABLE _failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" _found "${_found}")
  string(REPLACE "." "" _found "${_found}")
  list(REMOVE_DUPLICATES _found)
  if(_failed OR NOT _found)
    set(_found 90)
  endif()
  set(CTXBROKER_CUDA_ARCHITECTURES ${_found} 75-virtual CACHE STRING
      "GPUs to compile kernels for: 90 means machine code, 75-virtual means PTX")
endif()
