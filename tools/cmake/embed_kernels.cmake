# Compiles CUDA kernels and embeds them in a target. The installed CMake package has this file too.
include_guard(GLOBAL)
cmake_policy(VERSION 3.22)

# Compiles `source` to the fatbin `output`. Further arguments go to nvcc.
function(ctxbroker_compile_fatbin output source)
  # Only now, so that a project with no kernels of its own needs no nvcc.
  include(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/cuda_toolkit.cmake)
  set(targets "")
  foreach(architecture ${CTXBROKER_CUDA_ARCHITECTURES})
    if(architecture MATCHES "^(.+)-virtual$")
      list(APPEND targets -gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
    else()
      list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
    endif()
  endforeach()
  string(REPLACE " " "\\ " rule "${output}")  # nvcc escapes spaces everywhere but in this name.
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CTXBROKER_NVCC} -std=c++20 -fatbin ${targets} ${ARGN} -MD -MF ${output}.d
            -MT ${rule} -o ${output} ${source}
    DEPENDS ${source}
    DEPFILE ${output}.d
    COMMAND_EXPAND_LISTS VERBATIM)
endfunction()

# Adds the bytes of `file` to `target`, between the symbols `symbol`_begin and `symbol`_end.
function(ctxbroker_embed_file target symbol file)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${target}_embedded/${symbol}.cpp)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT [[
asm(".pushsection .rodata\n.balign 64\n"
    ".globl @symbol@_begin, @symbol@_end\n.hidden @symbol@_begin, @symbol@_end\n"
    "@symbol@_begin: .incbin \"@file@\"\n@symbol@_end: .byte 0\n.popsection");
]])
  target_sources(${target} PRIVATE ${source})
  set_source_files_properties(${source} TARGET_DIRECTORY ${target}
                              PROPERTIES OBJECT_DEPENDS ${file} SKIP_PRECOMPILE_HEADERS ON)
endfunction()

# ctxbroker_embed_kernels(<target> <file.cu> [NAME <name>] [HOST] [OPTIONS <nvcc option>...])
#
# Compiles the file and embeds it in the target. `#include "<name>.hpp"` then declares
# `ctxbroker::Image <name>()`. The name defaults to the file's stem. HOST adds a build for the
# host driver; <ctxbroker/kernel.hpp> says what such kernels may use.
function(ctxbroker_embed_kernels target file)
  cmake_parse_arguments(PARSE_ARGV 2 arg "HOST" "NAME" "OPTIONS")
  get_filename_component(file ${file} ABSOLUTE)
  if(NOT arg_NAME)
    get_filename_component(arg_NAME ${file} NAME_WE)
  endif()
  string(MAKE_C_IDENTIFIER ${arg_NAME} name)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${target}_embedded)
  set(includes "-I$<JOIN:$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>,$<SEMICOLON>-I>")

  ctxbroker_compile_fatbin(${folder}/${name}.fatbin ${file} "${includes}" ${arg_OPTIONS})
  ctxbroker_embed_file(${target} ${name}_cuda ${folder}/${name}.fatbin)
  set(host "{}")
  if(arg_HOST)
    # Not stripped: the broker shares a build only if its symbols show that it has no variable.
    add_custom_command(
      OUTPUT ${folder}/${name}.so
      COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -O2 -shared -fPIC -Wl,-Bsymbolic
              "${includes}" -MD -MF ${folder}/${name}.so.d
              -o ${folder}/${name}.so -x c++ ${file}
      DEPENDS ${file}
      DEPFILE ${folder}/${name}.so.d
      COMMAND_EXPAND_LISTS VERBATIM)
    ctxbroker_embed_file(${target} ${name}_host ${folder}/${name}.so)
    set(host "{${name}_host_begin, ${name}_host_end}")
  endif()

  file(CONFIGURE OUTPUT ${folder}/${name}.hpp @ONLY CONTENT [[
#pragma once
#include <ctxbroker/module.hpp>
extern "C" const std::byte @name@_cuda_begin[], @name@_cuda_end[];
extern "C" const std::byte @name@_host_begin[], @name@_host_end[];
inline ctxbroker::Image @name@() { return {{@name@_cuda_begin, @name@_cuda_end}, @host@}; }
]])
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${folder}>)
endfunction()
