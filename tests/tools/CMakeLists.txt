ctxbroker_test(tools_test
  SOURCES bench_test.cpp common_test.cpp train_failure_test.cpp train_test.cpp
  LIBRARIES test_support tools_common ctxbroker_ipc json)
add_dependencies(tools_test ctxbroker-train ctxbroker-bench)
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_SOURCE_DIR}/serial.cmake)
