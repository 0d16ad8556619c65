foreach(folder common cli train bench systemd)
  add_subdirectory(${folder})
endforeach()
