# Finds nvcc and the CUDA headers. Sets CTXBROKER_NVCC, CTXBROKER_CUDA_ROOT, CTXBROKER_CUDA_VERSION
# and CTXBROKER_CUDA_ARCHITECTURES, and adds the target ctxbroker_cuda_headers, which also has
# nccl.h where there is one. Run with `cmake -P`, it only prints what it found.
#
# CMake's own CUDA language is not used: only device images are compiled, nothing links to the
# toolkit, and NVIDIA's wheels do not have the layout that CMake expects.
include_guard(GLOBAL)
cmake_policy(VERSION 3.22)

# Sets `root` and `version` for this nvcc, and `problem` if it cannot build ctxbroker.
function(_ctxbroker_inspect_nvcc nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
    set(problem "does not run" PARENT_SCOPE)
    return()
  endif()
  set(version ${CMAKE_MATCH_1})
  get_filename_component(root ${nvcc}/../.. ABSOLUTE)
  # Each version of nvcc refuses a gcc that is newer than it knows.
  execute_process(COMMAND ${nvcc} -std=c++20 -E -x cu /dev/null
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE errors)
  set(problem "")
  if(version VERSION_LESS 13.0)  # The drop-in libcuda is built from its cuda.h.
    set(problem "is version ${version}")
  elseif(NOT EXISTS ${root}/include/cuda.h)
    set(problem "has no ${root}/include/cuda.h")
  elseif(failed)
    set(problem "cannot compile: ${errors}")
  endif()
  foreach(result root version problem)
    set(${result} "${${result}}" PARENT_SCOPE)
  endforeach()
endfunction()

# Takes the first nvcc that works. The machine's own come before the wheels of tools/install-deps.
function(_ctxbroker_find_cuda)
  get_filename_component(wheels ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../.deps ABSOLUTE)
  string(REPLACE ":" ";" path "$ENV{PATH}")
  set(candidates "$ENV{CUDA_HOME}/bin" "$ENV{CUDA_PATH}/bin")
  list(REMOVE_ITEM candidates /bin)
  list(APPEND candidates ${path} /usr/local/cuda/bin ${wheels}/cuda/bin)
  list(TRANSFORM candidates APPEND /nvcc)
  # The user's choice is final. That of an earlier run may have been removed, or be too old by now.
  if(CTXBROKER_NVCC AND CTXBROKER_NVCC STREQUAL _CTXBROKER_NVCC)
    list(PREPEND candidates ${CTXBROKER_NVCC})
  elseif(CTXBROKER_NVCC)
    set(candidates ${CTXBROKER_NVCC})
  endif()
  list(REMOVE_DUPLICATES candidates)

  set(refused "")
  foreach(nvcc IN LISTS candidates)
    if(NOT EXISTS ${nvcc})
      continue()
    endif()
    file(REAL_PATH ${nvcc} nvcc)  # nvcc finds its parts from the path by which it is called.
    _ctxbroker_inspect_nvcc(${nvcc})
    if(problem)
      string(APPEND refused "\n ${nvcc} ${problem}")
      continue()
    endif()
    set(CTXBROKER_NVCC ${nvcc} CACHE FILEPATH "The CUDA compiler" FORCE)
    set(_CTXBROKER_NVCC ${nvcc} CACHE INTERNAL "")
    set(CTXBROKER_CUDA_ROOT ${root} CACHE INTERNAL "")
    set(CTXBROKER_CUDA_VERSION ${version} CACHE INTERNAL "")
    message(STATUS "found nvcc ${version}: ${nvcc}")
    find_path(nccl nccl.h HINTS ${root}/include ${wheels}/nccl/include
              PATHS /usr/local/include /usr/include NO_CACHE)
    set(_ctxbroker_cuda_includes ${root}/include PARENT_SCOPE)
    if(nccl)
      message(STATUS "found nccl.h: ${nccl}")
      set(_ctxbroker_cuda_includes ${root}/include ${nccl} PARENT_SCOPE)
    endif()
    return()
  endforeach()
  if(NOT CMAKE_SCRIPT_MODE_FILE)
    message(FATAL_ERROR "There is no working nvcc 13.0 or later. Install the CUDA Toolkit, or set "
                        "CTXBROKER_NVCC to its full path. In a checkout of ctxbroker, "
                        "tools/install-deps fetches one.${refused}")
  endif()
endfunction()

# Machine code runs on the later GPUs of its major version, and PTX on every later GPU.
function(_ctxbroker_all_architectures result)
  execute_process(COMMAND ${CTXBROKER_NVCC} --list-gpu-code OUTPUT_VARIABLE known
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  list(SORT known COMPARE NATURAL)
  list(GET known 0 oldest)
  list(FILTER known INCLUDE REGEX "^(${oldest}|.*0)$")
  set(${result} ${known} ${oldest}-virtual PARENT_SCOPE)
endfunction()

_ctxbroker_find_cuda()
if(CMAKE_SCRIPT_MODE_FILE)
  return()
endif()

add_library(ctxbroker_cuda_headers INTERFACE IMPORTED GLOBAL)
target_include_directories(ctxbroker_cuda_headers INTERFACE ${_ctxbroker_cuda_includes})

if(CTXBROKER_CUDA_ARCHITECTURES STREQUAL "all")
  _ctxbroker_all_architectures(_found)
elseif(CTXBROKER_CUDA_ARCHITECTURES)
  return()
else()
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE _found RESULT_VARIABLE _failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" _found "${_found}")
  string(REPLACE "." "" _found "${_found}")
  list(REMOVE_DUPLICATES _found)
  if(_failed OR NOT _found)
    set(_found 90)
  endif()
  list(APPEND _found 75-virtual)
endif()
set(CTXBROKER_CUDA_ARCHITECTURES ${_found} CACHE STRING
    "GPUs to compile kernels for: 90 means machine code, 75-virtual means PTX; or all" FORCE)
