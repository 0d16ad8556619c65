add_library(ctxbroker_kernels STATIC gpu_image.cpp host.cpp plan.cpp)

# A fused multiply-add rounds once, so contraction on either side would change the bits.
target_compile_options(ctxbroker_kernels PRIVATE -ffp-contract=off)
set(nvcc_options -fmad=false --expt-relaxed-constexpr -I${PROJECT_SOURCE_DIR})
if(CTXBROKER_WERROR)
  list(APPEND nvcc_options -Werror=all-warnings)
endif()

# Other code calls the handlers, so they keep the calling convention and to the fewest registers.
set(handlers ${CMAKE_CURRENT_BINARY_DIR}/output_handlers.fatbin)
ctxbroker_compile_fatbin(${handlers} ${CMAKE_CURRENT_SOURCE_DIR}/output_handlers.cu ${nvcc_options}
                         -rdc=true -maxrregcount=24)
ctxbroker_embed_file(ctxbroker_kernels ctxbroker_output_handlers ${handlers})

# The driver reserves a kernel's local memory for every thread that the GPU can hold.
list(APPEND nvcc_options -Xptxas=--warn-on-local-memory-usage,--warn-on-spills)

set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/gpu_kernels.fatbin)
ctxbroker_compile_fatbin(${fatbin} ${CMAKE_CURRENT_SOURCE_DIR}/gpu_kernels.cu ${nvcc_options})
ctxbroker_embed_file(ctxbroker_kernels ctxbroker_kernels_fatbin ${fatbin})
