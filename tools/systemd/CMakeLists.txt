# The unit names no prefix. systemd reads this folder below /usr, /usr/local and ~/.local.
configure_file(ctxbrokerd@.service ${PROJECT_BINARY_DIR}/share/systemd/user/ctxbrokerd@.service
               COPYONLY)
