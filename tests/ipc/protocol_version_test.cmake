# The protocol's version follows the code of its headers, and not their comments.
# Run with SCRIPT, the path of protocol_version.cmake, and WORK, a folder to fill.
function(version_with command result)
  file(WRITE ${WORK}/top.hpp "#include \"commands/one.hpp\"\n")
  file(WRITE ${WORK}/commands/one.hpp "${command}\n")
  execute_process(COMMAND ${CMAKE_COMMAND} -DROOT=${WORK} -DCONSTANT=kVersion -DHEADERS=top.hpp
                          -DOUTPUT=${WORK}/version.cpp -P ${SCRIPT} COMMAND_ERROR_IS_FATAL ANY)
  file(STRINGS ${WORK}/version.cpp line REGEX "kVersion = [0-9]+")
  set(${result} "${line}" PARENT_SCOPE)
endfunction()

function(expect relation first second)
  version_with("${first}" first_version)
  version_with("${second}" second_version)
  set(found differs)
  if(first_version STREQUAL second_version)
    set(found stays)
  endif()
  if(NOT found STREQUAL relation)
    message(SEND_ERROR "the version ${found} between\n${first}\nand\n${second}")
  endif()
endfunction()

set(command "struct Fill { int a; short b; };")
expect(stays "${command}" "/// It's \"new\".\nstruct Fill {\n  int a;  /* Bytes. */\n  short b;\n};")
expect(differs "${command}" "struct Fill { int a; long b; };")
expect(differs "${command}" "struct Fill { short b; int a; };")
expect(differs "${command}" "struct Fill { int a; short b; char c; };")
expect(differs "auto k = \"//\"; int a;" "auto k = \"//\"; long a;")

file(READ ${WORK}/version.cpp.d dependencies)
if(NOT dependencies MATCHES "commands/one.hpp")
  message(SEND_ERROR "a change to an included header would not derive the version again")
endif()
