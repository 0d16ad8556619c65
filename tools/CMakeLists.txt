foreach(folder common cli train bench)
  add_subdirectory(${folder})
endforeach()
