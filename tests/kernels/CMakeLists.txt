ctxbroker_test(kernels_test
  SOURCES gpu.cpp gpu_test.cpp host_test.cpp plan_test.cpp reference.cpp scenario.cpp
  LIBRARIES ctxbroker_kernels ctxbroker_cuda_headers ${CMAKE_DL_LIBS})
set_source_files_properties(reference.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
