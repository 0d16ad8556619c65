add_executable(ctxbroker-train main.cpp brokers.cpp model.cpp report.cpp text.cpp training.cpp worker.cpp)
target_link_libraries(ctxbroker-train PRIVATE tools_common cli11 json)
ctxbroker_embed_kernels(ctxbroker-train model_kernels.cu HOST)
