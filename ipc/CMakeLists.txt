add_library(ctxbroker_ipc STATIC address_space.cpp failure.cpp folder.cpp free_list.cpp
            gpu_name.cpp image.cpp operation.cpp
            ring.cpp segment.cpp socket.cpp token.cpp wake.cpp)
target_link_libraries(ctxbroker_ipc PUBLIC Threads::Threads PRIVATE boost_interprocess)
