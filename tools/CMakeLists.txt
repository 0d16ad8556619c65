foreach(folder common train bench)
  add_subdirectory(${folder})
endforeach()
