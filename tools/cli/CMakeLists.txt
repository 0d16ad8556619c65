add_library(tools_cli STATIC
  child.cpp doctor.cpp first_broker.cpp job.cpp launch.cpp nvidia_probes.cpp operations.cpp
  handicaps.cpp private_brokers.cpp process_facts.cpp report_json.cpp report_text.cpp settings.cpp
  settings_text.cpp survey.cpp table.cpp top.cpp unique.cpp watcher.cpp)
target_link_libraries(tools_cli PUBLIC tools_common PRIVATE json ${CMAKE_DL_LIBS})

# The project has the name "ctxbroker" too, and so has the client library's file.
add_executable(ctxbroker_cli main.cpp)
set_target_properties(ctxbroker_cli PROPERTIES OUTPUT_NAME ctxbroker)
target_link_libraries(ctxbroker_cli PRIVATE tools_cli cli11)
add_dependencies(ctxbroker_cli ctxbroker_drop_in_cuda ctxbroker_drop_in_nccl
                 ctxbroker_drop_in_ctxbroker-devices ctxbroker_drop_in_nvidia-ml ctxbroker_loader)
