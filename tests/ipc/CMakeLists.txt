ctxbroker_test(ipc_test SOURCES ring_test.cpp parsing_test.cpp memory_test.cpp
               LIBRARIES ctxbroker_ipc test_support)

add_test(NAME ProtocolVersion.FollowsTheLayoutOfCommands
         COMMAND ${CMAKE_COMMAND} -DSCRIPT=${PROJECT_SOURCE_DIR}/tools/cmake/protocol_version.cmake
                 -DWORK=${CMAKE_CURRENT_BINARY_DIR}/protocol_version
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/protocol_version_test.cmake)
