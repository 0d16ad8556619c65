// Keeps the worker's RAM close to what it uses, though its threads come and go.
#pragma once

#include <malloc.h>

#include <mutex>

namespace ctxbroker::broker {

/// Call before the first thread starts. By default glibc raises its thresholds to the largest
/// block freed so far, and then keeps up to 64 MiB in the arena of each thread that ever lived.
inline void limit_free_host_memory() {
  mallopt(M_MMAP_THRESHOLD, 1 << 20);
  mallopt(M_TRIM_THRESHOLD, 2 << 20);
}

/// Gives the kernel the free pages in the middle of the heaps too.
inline void return_free_host_memory() {
  // Where another allocator replaces glibc's, the first call sets glibc's up, without a lock.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  malloc_trim(0);
}

}  // namespace ctxbroker::broker
