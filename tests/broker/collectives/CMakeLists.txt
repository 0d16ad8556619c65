ctxbroker_test(links_test
  SOURCES failure_test.cpp namespace_test.cpp order_test.cpp random_world.cpp world_test.cpp
  LIBRARIES ctxbroker_broker test_support ctxbroker_ipc json)
ctxbroker_embed_kernels(links_test idle_kernel.cu HOST)
add_dependencies(links_test ctxbroker-train)
