set(docs ${PROJECT_SOURCE_DIR}/docs)
add_subdirectory(${docs}/examples examples)

ctxbroker_test(docs_test SOURCES docs_test.cpp LIBRARIES test_support)
get_directory_property(examples DIRECTORY ${docs}/examples BUILDSYSTEM_TARGETS)
add_dependencies(docs_test ${examples})

# The text is embedded, so that the test runs away from the source tree.
file(GLOB sources CONFIGURE_DEPENDS ${docs}/examples/*.cpp ${docs}/examples/*.cu ${docs}/examples/*.txt)
set(all_sources ${CMAKE_CURRENT_BINARY_DIR}/example_sources.txt)
add_custom_command(OUTPUT ${all_sources} COMMAND ${CMAKE_COMMAND} -E cat ${sources} > ${all_sources}
                   DEPENDS ${sources} VERBATIM)
ctxbroker_embed_file(docs_test example_sources ${all_sources})
ctxbroker_embed_file(docs_test api_guide ${docs}/cpp-api.md)
