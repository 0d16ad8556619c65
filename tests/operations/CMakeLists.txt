ctxbroker_test(operations_test
  SOURCES asserts_test.cpp faults_test.cpp kills_test.cpp neighbours_test.cpp reports_test.cpp
          restoration_test.cpp scale_test.cpp stalls_test.cpp support.cpp worker_kills_test.cpp
  LIBRARIES api_harness plain_test_kernels ctxbroker_ipc)
