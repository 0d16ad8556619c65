// Something to load between collectives.
#include <ctxbroker/kernel.hpp>

extern "C" __global__ void idle() {}
CTXBROKER_HOST_KERNEL(idle);
