# The programs run on whichever python3 the PATH holds at test time: it is the one with PyTorch.
find_program(CTXBROKER_PYTHON3 python3)
if(CTXBROKER_PYTHON3)
  add_test(NAME Programs.MatchNative/cuda
           COMMAND env python3 ${CMAKE_CURRENT_SOURCE_DIR}/run.py --build ${PROJECT_BINARY_DIR})
  add_test(NAME Programs.HarnessGivesTheRightVerdicts
           COMMAND ${CTXBROKER_PYTHON3} -B ${CMAKE_CURRENT_SOURCE_DIR}/harness_test.py)
  # Serial, as it reads the memory of the whole GPU.
  set_tests_properties(Programs.MatchNative/cuda
                       PROPERTIES SKIP_RETURN_CODE 77 RUN_SERIAL TRUE TIMEOUT 1800)
endif()
