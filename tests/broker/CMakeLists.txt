ctxbroker_test(broker_test SOURCES scheduler_test.cpp daemon_test.cpp protocol_test.cpp tenant_test.cpp
                       independence_test.cpp
               LIBRARIES ctxbroker_broker test_support)
