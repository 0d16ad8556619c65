file(GLOB sources CONFIGURE_DEPENDS session/*.cpp streams/*.cpp supervisor/*.cpp worker/*.cpp)
ctxbroker_test(broker_test SOURCES ${sources} LIBRARIES ctxbroker_broker test_support)
