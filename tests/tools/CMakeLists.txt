ctxbroker_test(tools_test
  SOURCES bench_test.cpp common_test.cpp train_failure_test.cpp train_test.cpp
  LIBRARIES test_support tools_common ctxbroker_ipc json)
add_dependencies(tools_test ctxbroker-train ctxbroker-bench)
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_SOURCE_DIR}/serial.cmake)

find_program(CTXBROKER_PYTHON3 python3)
# Python cannot load the sanitized libraries that the broker's mode preloads.
if(CTXBROKER_PYTHON3 AND NOT CTXBROKER_SANITIZE)
  add_test(NAME SharingBench.Harness
           COMMAND ${CTXBROKER_PYTHON3} -B ${CMAKE_CURRENT_SOURCE_DIR}/sharing/sharing_test.py
                   ${PROJECT_BINARY_DIR})
  set_tests_properties(SharingBench.Harness PROPERTIES TIMEOUT 300)
endif()
