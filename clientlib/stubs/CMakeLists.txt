# Builds lib/ctxbroker/lib<name>.so.<soversion> from <name>.cpp, as the target ctxbroker::<name>.
function(ctxbroker_drop_in name soversion)
  set(target ctxbroker_drop_in_${name})
  add_library(${target} SHARED ${name}.cpp)
  add_library(ctxbroker::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${soversion}
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/ctxbroker
                        BUILD_RPATH "$ORIGIN/..")
  # A stub reads past its caller's arguments, and loads into programs that have no sanitizer.
  target_compile_options(${target} PRIVATE -fno-sanitize=all -fno-exceptions -O2)
  target_link_options(${target} PRIVATE -fno-sanitize=all -Wl,--as-needed -Wl,-z,nodelete)
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS} INTERFACE ctxbroker_cuda_headers)
  # An RPATH, unlike a RUNPATH, wins over an LD_LIBRARY_PATH that has NVIDIA's library in it.
  target_link_options(${target} INTERFACE -Wl,--disable-new-dtags)
  add_dependencies(${target} ctxbroker_client)
endfunction()

ctxbroker_drop_in(cuda 1)
ctxbroker_drop_in(nccl 2)
ctxbroker_drop_in(ctxbroker-devices 0)

# Only a job with virtual devices has this folder on its path.
ctxbroker_drop_in(nvidia-ml 1)
set_target_properties(ctxbroker_drop_in_nvidia-ml PROPERTIES BUILD_RPATH "$ORIGIN/../.."
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/ctxbroker/devices)
