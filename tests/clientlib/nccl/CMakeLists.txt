ctxbroker_test(nccl_test SOURCES collective_test.cpp conformance_test.cpp library_test.cpp
               lifecycle_test.cpp newer_calls_test.cpp
               LIBRARIES test_support ctxbroker_broker ctxbroker::nccl ctxbroker::cuda ${CMAKE_DL_LIBS})
