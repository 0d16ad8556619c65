ctxbroker_test(operations_test
  SOURCES faults_test.cpp kills_test.cpp neighbours_test.cpp reports_test.cpp scale_test.cpp
          stalls_test.cpp support.cpp
  LIBRARIES api_harness plain_test_kernels ctxbroker_ipc)
