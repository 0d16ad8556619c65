# `installed` compiles this one itself. The target is for the linters.
add_library(load_drop_ins OBJECT EXCLUDE_FROM_ALL load_drop_ins.cpp)

add_executable(container_guest container_guest.cpp)
target_link_libraries(container_guest PRIVATE ctxbroker::client)
ctxbroker_test(container_test SOURCES container_test.cpp LIBRARIES test_support)
add_dependencies(container_test container_guest ctxbroker_cli ctxbroker-train)

# An instrumented library links only to instrumented programs, and exports more.
if(CTXBROKER_SANITIZE OR NOT CTXBROKER_INSTALL)
  return()
endif()

# packaging_test(<name> <command>...)
function(packaging_test name)
  add_test(NAME Packaging.${name} COMMAND ${ARGN})
  set_tests_properties(Packaging.${name} PROPERTIES TIMEOUT 300 ENVIRONMENT
                       "CXX=${CMAKE_CXX_COMPILER};CMAKE_GENERATOR=${CMAKE_GENERATOR}")
endfunction()

set(here ${CMAKE_CURRENT_SOURCE_DIR})
packaging_test(WorksFromAMovedPrefix ${here}/installed install ${PROJECT_BINARY_DIR})
packaging_test(CompletesInBash ${here}/completion ${PROJECT_BINARY_DIR})
packaging_test(KeepsItsInterface env python3 ${PROJECT_SOURCE_DIR}/tools/lint/interface.py
               ${PROJECT_BINARY_DIR})
