add_library(api_harness STATIC harness.cpp)
target_link_libraries(api_harness PUBLIC test_support Threads::Threads)
ctxbroker_compile_as_test(api_harness)
ctxbroker_embed_kernels(api_harness test_kernels.cu HOST)

ctxbroker_test(api_test
  SOURCES collective_test.cpp communicator_test.cpp cuda_ipc_test.cpp memory_test.cpp
          module_test.cpp reference.cpp replay_test.cpp session_test.cpp sharing_test.cpp stream_test.cpp
  LIBRARIES api_harness ctxbroker_cuda_headers)

# The same kernels as a bare cubin, for the first architecture of the build.
list(GET CTXBROKER_CUDA_ARCHITECTURES 0 architecture)
string(REGEX MATCH "^[0-9]+" architecture ${architecture})
set(cubin ${CMAKE_CURRENT_BINARY_DIR}/test_kernels.cubin)
add_custom_command(
  OUTPUT ${cubin}
  COMMAND ${CTXBROKER_NVCC} -std=c++20 -cubin -arch=sm_${architecture}
          -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/clientlib/include -o ${cubin}
          ${CMAKE_CURRENT_SOURCE_DIR}/test_kernels.cu
  DEPENDS test_kernels.cu ${PROJECT_SOURCE_DIR}/tests/support/kernel_time.cuh
  VERBATIM)
ctxbroker_embed_file(api_test test_cubin ${cubin})
set_source_files_properties(module_test.cpp PROPERTIES
                            COMPILE_DEFINITIONS CUBIN_ARCHITECTURE=${architecture})
