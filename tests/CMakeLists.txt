find_package(GTest REQUIRED)
include(GoogleTest)

# Tests and their helper programs sit beside bin/ and lib/, and find both from their own path.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)

# ctxbroker_test(<name> SOURCES <file>... LIBRARIES <target>...)
function(ctxbroker_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O0)  # Halves the build time.
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 300)
endfunction()

foreach(folder support ipc kernels broker clientlib driver_api links nccl loader operations tools cli docs
               programs packaging fuzz)
  add_subdirectory(${folder})
endforeach()
