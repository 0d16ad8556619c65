add_library(test_support STATIC peer.cpp process.cpp sandbox.cpp)
target_link_libraries(test_support PUBLIC ctxbroker::client GTest::gmock ${CMAKE_DL_LIBS})
ctxbroker_compile_as_test(test_support)
