// map_file FILE NAME: takes NAME, maps FILE as a process with a context maps the driver's, prints
// its pid, and stays until FILE is removed.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cstdio>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  prctl(PR_SET_NAME, argv[2]);
  const int fd = open(argv[1], O_RDONLY);
  if (mmap(nullptr, 1, PROT_READ, MAP_SHARED, fd, 0) == MAP_FAILED) return 1;
  std::printf("%d\n", getpid());
  std::fflush(stdout);
  while (access(argv[1], F_OK) == 0) usleep(10'000);
  return 0;
}
