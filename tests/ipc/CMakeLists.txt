ctxbroker_test(ipc_test SOURCES ring_test.cpp parsing_test.cpp memory_test.cpp
               LIBRARIES ctxbroker_ipc test_support)
