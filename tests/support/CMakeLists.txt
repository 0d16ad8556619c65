add_library(test_support STATIC peer.cpp process.cpp sandbox.cpp)
target_link_libraries(test_support PUBLIC ctxbroker::client GTest::gmock ${CMAKE_DL_LIBS})
ctxbroker_compile_as_test(test_support)

add_library(plain_test_kernels STATIC)
target_include_directories(plain_test_kernels PUBLIC ${PROJECT_SOURCE_DIR}/clientlib/include)
ctxbroker_embed_kernels(plain_test_kernels plain_kernels.cu HOST)
