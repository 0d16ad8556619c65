# CTest reads this once it has discovered the tests. A test that reads the memory of the whole GPU
# must have the GPU to itself.
foreach(test ${tools_test_TESTS})
  if(test MATCHES "MemoryBench.*/cuda")
    set_tests_properties(${test} PROPERTIES RUN_SERIAL TRUE)
  endif()
endforeach()
