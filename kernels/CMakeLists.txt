add_library(ctxbroker_kernels STATIC gpu_image.cpp host.cpp plan.cpp)

# A fused multiply-add rounds once, so contraction on either side would change the bits.
target_compile_options(ctxbroker_kernels PRIVATE -ffp-contract=off)
set(nvcc_options -fmad=false --expt-relaxed-constexpr -I${PROJECT_SOURCE_DIR})

# The driver reserves a kernel's local memory for every thread that the GPU can hold.
list(APPEND nvcc_options -Xptxas=--warn-on-local-memory-usage,--warn-on-spills)
if(CTXBROKER_WERROR)
  list(APPEND nvcc_options -Werror=all-warnings)
endif()

set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/gpu_kernels.fatbin)
ctxbroker_compile_fatbin(${fatbin} ${CMAKE_CURRENT_SOURCE_DIR}/gpu_kernels.cu ${nvcc_options})
ctxbroker_embed_file(ctxbroker_kernels ctxbroker_kernels_fatbin ${fatbin})
