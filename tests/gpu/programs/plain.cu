// Plain CUDA C++.
//   plain copies        one of each kind of work
//   plain profiler      100 kernels between cudaProfilerStart and Stop, and 200 outside
//   plain busy MS       keeps the queue full of kernels of MS milliseconds, and never ends
//   plain threads N     N threads launch and wait for ten seconds

#include <cuda_profiler_api.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

__global__ void spin(long long nanoseconds) {
  long long start, time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  while (time - start < nanoseconds);
}

__attribute__((noinline)) void launch_several(int count, cudaStream_t stream = nullptr) {
  for (int i = 0; i < count; ++i) spin<<<1, 1, 0, stream>>>(0);
}

void copies() {
  char pageable[256] = {}, *pinned, *device;
  cudaMallocHost(&pinned, 512);
  cudaMalloc(&device, 512);
  cudaMemcpy(device, pageable, 256, cudaMemcpyHostToDevice);
  cudaMemset(device, 0, 64);
  launch_several(3);
  cudaMemcpy(pinned, device, 512, cudaMemcpyDeviceToHost);
}

void profiler() {
  for (int i = 0; i < 100; ++i) {
    launch_several(2);
    cudaProfilerStart();
    launch_several(1);
    cudaProfilerStop();
  }
}

void threads(int count) {
  const auto until = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  std::vector<std::thread> workers;
  for (int i = 0; i < count; ++i) {
    workers.emplace_back([&] {
      cudaStream_t stream;
      cudaStreamCreate(&stream);
      const cudaLaunchConfig_t config{1, 1, 0, stream};
      while (std::chrono::steady_clock::now() < until) {
        launch_several(10, stream);
        for (int i = 0; i < 10; ++i) cudaLaunchKernelEx(&config, spin, 0);  // as cuBLAS launches
        if (cudaStreamSynchronize(stream) || cudaGetLastError()) abort();
      }
    });
  }
  for (std::thread& worker : workers) worker.join();
}

int main(int, char** arguments) {
  const std::string mode = arguments[1];
  if (mode == "copies") copies();
  if (mode == "profiler") profiler();
  if (mode == "threads") threads(atoi(arguments[2]));
  if (mode == "busy") {
    cudaFree(nullptr);
    puts("started");
    fflush(stdout);
    for (;;) spin<<<1, 1>>>(atof(arguments[2]) * 1e6);
  }
  return cudaDeviceSynchronize() || cudaDeviceReset();
}
