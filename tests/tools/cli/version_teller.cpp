// Answers what `ctxbroker doctor` asks of a driver with two GPUs, and of NCCL. The version of both
// is $TOLD_VERSION.
#include <cstdlib>
#include <cstring>

extern "C" {

int cuInit(unsigned /*flags*/) { return 0; }

int cuDeviceGetCount(int* count) {
  *count = 2;
  return 0;
}

int cuDeviceGetUuid_v2(char* uuid, int device) {
  std::memset(uuid, 0xaa + 0x11 * device, 16);
  return 0;
}

int cuDriverGetVersion(int* version) {
  const char* const told = std::getenv("TOLD_VERSION");
  *version = told != nullptr ? std::atoi(told) : 0;
  return 0;
}

int ncclGetVersion(int* version) { return cuDriverGetVersion(version); }
}
