add_executable(ctxbroker-bench collectives.cpp device_meter.cpp main.cpp memory.cpp operations.cpp
                               own_context.cpp private_broker.cpp report.cpp)
target_link_libraries(ctxbroker-bench PRIVATE tools_common cli11 json ctxbroker_cuda_headers
                                              ${CMAKE_DL_LIBS})
ctxbroker_embed_kernels(ctxbroker-bench bench_kernels.cu HOST)
