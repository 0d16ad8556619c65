add_executable(map_file map_file.cpp)

# Stands in for each drop-in library, and like them loads into programs that have no sanitizer.
add_library(stand_in MODULE stand_in.cpp)
set_target_properties(stand_in PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
target_compile_options(stand_in PRIVATE -fno-sanitize=all)
target_link_options(stand_in PRIVATE -fno-sanitize=all -Wl,--as-needed)

ctxbroker_test(cli_test
  SOURCES env_test.cpp installation.cpp run_test.cpp terminal_test.cpp watcher_test.cpp
  LIBRARIES test_support tools_cli json)
add_dependencies(cli_test ctxbroker_cli map_file stand_in)
