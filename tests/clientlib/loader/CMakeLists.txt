set(stand_ins ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/newer)

# Builds test-bin/newer/<folder>/lib<name>.so.<soversion>, which exports `call`.
function(newer_library folder name soversion call)
  add_library(newer_${name} SHARED newer_library.cpp)
  set_target_properties(newer_${name} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${soversion}
                        CXX_VISIBILITY_PRESET default
                        LIBRARY_OUTPUT_DIRECTORY ${stand_ins}/${folder})
  target_compile_definitions(newer_${name} PRIVATE CALL=${call})
endfunction()

newer_library(wheel nccl 2 ncclNewer)
newer_library(driver cuda 1 cuNewer)
newer_library(driver nvidia-ml 1 nvmlNewer)
newer_library(driver nvcuvid 1 cuvidCreateDecoder)
newer_library(driver nvidia-encode 1 NvEncodeAPICreateInstance)
newer_library(driver nvidia-opticalflow 1 NvOFAPICreateInstanceCuda)

# Like PyTorch, these find NCCL by an RPATH, and the driver's libraries by the loader's search.
add_executable(newer_program newer_user.cpp)
add_library(newer_module MODULE newer_user.cpp)
foreach(user newer_program newer_module)
  set_target_properties(${user} PROPERTIES BUILD_WITH_INSTALL_RPATH ON
                        INSTALL_RPATH "$ORIGIN/newer/wheel"
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  target_link_libraries(${user} PRIVATE newer_nccl newer_cuda newer_nvidia-ml newer_nvcuvid)
  target_link_options(${user} PRIVATE -Wl,-z,now -Wl,--disable-new-dtags)
endforeach()

add_executable(call_by_name call_by_name.cpp)
target_link_libraries(call_by_name PRIVATE ${CMAKE_DL_LIBS})

add_library(large_tls MODULE large_tls.cpp)
set_target_properties(large_tls PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
target_compile_options(large_tls PRIVATE -fno-sanitize=all)
target_link_options(large_tls PRIVATE -fno-sanitize=all -Wl,--as-needed)

ctxbroker_test(loader_test SOURCES loader_cache_test.cpp substitution_test.cpp
               LIBRARIES test_support)
add_dependencies(loader_test call_by_name ctxbroker_cli large_tls newer_module newer_program
                 newer_nvidia-encode newer_nvidia-opticalflow)
