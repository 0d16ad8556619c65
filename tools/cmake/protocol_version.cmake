# Derives a protocol's version from the headers that define its messages.
#
#   ctxbroker_protocol_version(<target> <constant> <header>...)
#
# adds one generated source to the target. It defines the qualified std::uint32_t <constant>, which
# the first header declares, from a hash of the headers and of all that they include in quotes.
# Comments and spacing do not count. The headers' paths are relative to the root of the project.
#
# The build runs this same file as a script, with ROOT, CONSTANT, HEADERS and OUTPUT set.
cmake_policy(VERSION 3.22)

function(ctxbroker_protocol_version target constant)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/protocol_version.cpp)
  list(JOIN ARGN "," headers)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DCONSTANT=${constant}
            -DHEADERS=${headers} -DOUTPUT=${output} -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    DEPFILE ${output}.d
    COMMENT "Deriving ${constant}"
    VERBATIM)
  target_sources(${target} PRIVATE ${output})
endfunction()

if(NOT CMAKE_SCRIPT_MODE_FILE)
  return()
endif()

# Sets `result` to the text of `file`, with one space for each run of comments and spacing.
function(read_code file result)
  file(READ "${file}" rest)
  set(code "")
  # Literals are matched too, as they may hold what looks like the start of a comment.
  while(rest MATCHES "'\\\\?\"'|\"([^\"\\\\\n]|\\\\.)*\"|//[^\n]*|/\\*[^*]*\\*+([^/*][^*]*\\*+)*/")
    set(token "${CMAKE_MATCH_0}")
    string(FIND "${rest}" "${token}" start)
    string(LENGTH "${token}" length)
    math(EXPR end "${start} + ${length}")
    string(SUBSTRING "${rest}" 0 ${start} before)
    string(SUBSTRING "${rest}" ${end} -1 rest)
    if(token MATCHES "^/")
      set(token " ")
    endif()
    string(APPEND code "${before}${token}")
  endwhile()
  string(REGEX REPLACE "[ \t\r\n]+" " " code " ${code}${rest} ")
  set(${result} "${code}" PARENT_SCOPE)
endfunction()

string(REPLACE "," ";" unread "${HEADERS}")
list(GET unread 0 declaring_header)
list(TRANSFORM unread PREPEND "${ROOT}/")
set(read "")
set(all_code "")
while(unread)
  list(POP_FRONT unread header)
  cmake_path(NORMAL_PATH header)
  if(header IN_LIST read)
    continue()
  endif()
  list(APPEND read "${header}")
  read_code("${header}" code)
  string(APPEND all_code "${code}")
  cmake_path(GET header PARENT_PATH folder)
  string(REGEX MATCHALL "# ?include ?\"[^\"]+\"" includes "${code}")
  list(TRANSFORM includes REPLACE "^[^\"]*\"(.*)\"$" "\\1")
  foreach(name IN LISTS includes)
    if(EXISTS "${folder}/${name}")
      list(APPEND unread "${folder}/${name}")
    else()
      list(APPEND unread "${ROOT}/${name}")
    endif()
  endforeach()
endwhile()

# Always nine digits, so never the 1 of release 0.1.0.
string(SHA256 hash "${all_code}")
string(SUBSTRING ${hash} 0 12 hash)
math(EXPR version "100000000 + 0x${hash} % 900000000")
file(WRITE "${OUTPUT}"
     "#include \"${declaring_header}\"\n\nconstinit const std::uint32_t ${CONSTANT} = ${version};\n")

set(rule "${OUTPUT}:" ${read})
list(TRANSFORM rule REPLACE "([ #])" "\\\\\\1")
list(JOIN rule " " rule)
file(WRITE "${OUTPUT}.d" "${rule}\n")
