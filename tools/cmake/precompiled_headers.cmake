# Most of a file's compile time goes to the standard library and to GoogleTest, so each is parsed
# once for all targets. clang-tidy does without, and so finds an #include that is missing.

set(ctxbroker_standard_headers
    <algorithm> <array> <atomic> <chrono> <condition_variable> <deque> <filesystem> <functional>
    <map> <memory> <mutex> <optional> <set> <span> <sstream> <string> <thread> <unordered_map>
    <variant> <vector>)

# Makes `name` a set of precompiled headers. Its users must have the same code-generation options.
function(ctxbroker_header_set name)
  set(source ${PROJECT_BINARY_DIR}/${name}.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT "")
  add_library(${name} OBJECT ${source})
  target_precompile_headers(${name} PRIVATE ${ARGN})
endfunction()

function(ctxbroker_use_header_set set)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    return()  # clang refuses a set that was built with other definitions.
  endif()
  foreach(target ${ARGN})
    target_precompile_headers(${target} REUSE_FROM ${set})
    target_compile_options(${target} PRIVATE -fPIC)  # A program would otherwise get -fPIE.
  endforeach()
endfunction()

ctxbroker_header_set(ctxbroker_standard_pch ${ctxbroker_standard_headers})
