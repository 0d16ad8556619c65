file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(ctxbroker_ipc STATIC ${sources})
target_link_libraries(ctxbroker_ipc PUBLIC Threads::Threads PRIVATE boost_interprocess)
