ctxbroker_test(util_test SOURCES util_test.cpp LIBRARIES ctxbroker_util)
