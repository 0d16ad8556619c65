add_library(ctxbroker_client INTERFACE)
target_include_directories(ctxbroker_client INTERFACE include)
add_library(ctxbroker::client ALIAS ctxbroker_client)
