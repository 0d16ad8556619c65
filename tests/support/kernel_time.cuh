// Time for kernels that are built for the GPU and for the host driver.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
static __device__ std::uint64_t nanoseconds() {
  std::uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}
static __device__ void rest() { __nanosleep(10'000); }
#else
#include <chrono>
#include <thread>
static std::uint64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}
static void rest() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }
#endif
