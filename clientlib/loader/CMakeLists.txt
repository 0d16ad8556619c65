add_library(ctxbroker_loader MODULE audit.cpp elf_file.cpp generated_library.cpp own_files.cpp
            refusing_functions.cpp search.cpp static_tls.cpp substitution.cpp)
set_target_properties(ctxbroker_loader PROPERTIES OUTPUT_NAME ctxbroker-loader SUFFIX .so.0
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/ctxbroker)
# Every process of a job loads it, so it needs only the C library, and has no sanitizer.
target_compile_options(ctxbroker_loader PRIVATE -fno-sanitize=all -fno-exceptions -O2)
target_link_options(ctxbroker_loader PRIVATE -fno-sanitize=all -static-libstdc++ -static-libgcc
                    -Wl,--as-needed -Wl,--gc-sections -Wl,-z,now
                    -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_property(TARGET ctxbroker_loader APPEND PROPERTY LINK_DEPENDS
             ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(ctxbroker_loader PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(ctxbroker_loader ctxbroker_nccl_stubs ctxbroker_drop_in_nccl)
