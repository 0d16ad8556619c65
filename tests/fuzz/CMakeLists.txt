set(targets fuzz.cpp rig.cpp ring.cpp socket.cpp links.cpp images.cpp image_reader.cpp handles.cpp)

# The client library hides its core, so the program takes that in itself.
if(CTXBROKER_SANITIZE MATCHES fuzzer)
  set(program fuzzer)
  file(GLOB_RECURSE client CONFIGURE_DEPENDS ../../clientlib/core/*.cpp ../../clientlib/api/*.cpp)
  add_executable(fuzzer libfuzzer.cpp ${targets} ${client})
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
else()
  set(program fuzz_test)
  ctxbroker_test(fuzz_test SOURCES fuzz_test.cpp ${targets}
                 "$<FILTER:$<TARGET_OBJECTS:ctxbroker_client>,INCLUDE,[.]dir/[./]*(core|api)/>")
endif()
target_include_directories(${program} PRIVATE ${PROJECT_SOURCE_DIR}/clientlib/include)
target_link_libraries(${program} PRIVATE ctxbroker_broker ctxbroker_cuda_headers image_samples libuv)
target_link_options(${program} PRIVATE -Wl,--wrap=uv_timer_start)  # See links.cpp.
