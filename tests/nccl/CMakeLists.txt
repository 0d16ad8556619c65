ctxbroker_test(nccl_test SOURCES collective_test.cpp library_test.cpp lifecycle_test.cpp
               LIBRARIES test_support ctxbroker_broker ctxbroker::nccl ctxbroker::cuda ${CMAKE_DL_LIBS})
