cmake_minimum_required(VERSION 3.22)
project(ctxbroker VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "One CUDA context for all the processes of a GPU")

option(CTXBROKER_TESTS "Build the tests and the examples" ${PROJECT_IS_TOP_LEVEL})
option(CTXBROKER_WERROR "Treat warnings as errors" ${PROJECT_IS_TOP_LEVEL})
option(CTXBROKER_INSTALL "Add the rules for installing and packaging" ${PROJECT_IS_TOP_LEVEL})
set(CTXBROKER_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# The build tree is laid out as an installation, and works wherever it is moved.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)  # Fires falsely inside std::string.
endif()
if(CTXBROKER_WERROR)
  add_compile_options(-Werror)
endif()
if(CTXBROKER_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1")  # With instrumentation, -O1 compiles much more slowly.
  add_compile_options(-fsanitize=${CTXBROKER_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${CTXBROKER_SANITIZE})
endif()
add_compile_definitions(CTXBROKER_VERSION="${PROJECT_VERSION}")
include_directories(${PROJECT_SOURCE_DIR})

include(tools/cmake/dependencies.cmake)
include(tools/cmake/embed_kernels.cmake)
include(tools/cmake/precompiled_headers.cmake)

foreach(folder util ipc kernels broker clientlib tools)
  add_subdirectory(${folder})
endforeach()
ctxbroker_use_header_set(ctxbroker_standard_pch ctxbroker_ipc ctxbroker_broker ctxbroker_client
                         tools_common tools_cli ctxbroker-bench ctxbroker-train)
if(CTXBROKER_INSTALL)
  include(tools/packaging/install.cmake)
endif()
if(CTXBROKER_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
