// Stands in for a release of one of NVIDIA's libraries that has the call CALL, which ctxbroker
// lacks. A result of 77 shows that a program has reached this library.
extern "C" {

int CALL() { return 77; }  // NOLINT(readability-identifier-naming)

int ncclGroupStart() { return 77; }

int cuDriverGetVersion(int* version) {
  *version = 77;
  return 0;
}

int ncclGetVersion(int* version) {
  *version = 99900;
  return 0;
}
}
