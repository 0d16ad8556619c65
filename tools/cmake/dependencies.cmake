# Finds what ctxbroker is built from. `tools/install-deps` installs all of it.
include(${CMAKE_CURRENT_LIST_DIR}/cuda_toolkit.cmake)

find_package(Threads REQUIRED)

# Adds `target` for a header-only library, or adds its Debian package to `missing_packages`.
set(missing_packages "")
function(ctxbroker_header_library target header package)
  find_path(${target}_INCLUDE_DIR ${header})
  if(NOT ${target}_INCLUDE_DIR)
    set(missing_packages ${missing_packages} ${package} PARENT_SCOPE)
  endif()
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE ${${target}_INCLUDE_DIR})
endfunction()

ctxbroker_header_library(boost_headers boost/interprocess/mapped_region.hpp libboost-dev)
ctxbroker_header_library(cli11 CLI/CLI.hpp libcli11-dev)
ctxbroker_header_library(json nlohmann/json.hpp nlohmann-json3-dev)
ctxbroker_header_library(xxhash_headers xxhash.h libxxhash-dev)
if(CTXBROKER_SANITIZE)  # With -Og, gcc fails to inline what xxHash demands.
  target_compile_definitions(xxhash_headers INTERFACE XXH_NO_INLINE_HINTS=1)
endif()

# These are compiled in, so that the daemon runs where none of them is installed.
ctxbroker_header_library(spdlog_headers spdlog/spdlog.h libspdlog-dev)
target_compile_definitions(spdlog_headers INTERFACE FMT_HEADER_ONLY)

ctxbroker_header_library(libuv uv.h libuv1-dev)
ctxbroker_header_library(liblz4 lz4.h liblz4-dev)
ctxbroker_header_library(libzstd zstd.h libzstd-dev)

if(missing_packages)
  list(JOIN missing_packages " " missing_packages)
  message(FATAL_ERROR "System packages are missing. Install them, or your system's equivalents:\n"
                      " apt-get install ${missing_packages}")
endif()

find_library(LIBUV_ARCHIVE NAMES libuv_a.a libuv.a uv REQUIRED)
target_link_libraries(libuv INTERFACE ${LIBUV_ARCHIVE} ${CMAKE_DL_LIBS} Threads::Threads)
foreach(name lz4 zstd)
  find_library(LIB${name}_ARCHIVE NAMES lib${name}.a ${name} REQUIRED)
  target_link_libraries(lib${name} INTERFACE ${LIB${name}_ARCHIVE})
endforeach()
