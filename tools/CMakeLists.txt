foreach(folder common train)
  add_subdirectory(${folder})
endforeach()
