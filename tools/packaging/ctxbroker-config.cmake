# find_package(ctxbroker) gives the target ctxbroker::client and ctxbroker_embed_kernels().
include(${CMAKE_CURRENT_LIST_DIR}/ctxbroker-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/embed_kernels.cmake)
