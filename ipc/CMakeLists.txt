file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(ctxbroker_ipc STATIC ${sources})
target_link_libraries(ctxbroker_ipc PUBLIC ctxbroker_util Threads::Threads
                      PRIVATE boost_headers xxhash_headers)

include(${PROJECT_SOURCE_DIR}/tools/cmake/protocol_version.cmake)
ctxbroker_protocol_version(ctxbroker_ipc ctxbroker::ipc::kProtocolVersion
                           ipc/handshake.hpp ipc/admin.hpp ipc/control.hpp ipc/protocol.hpp)
