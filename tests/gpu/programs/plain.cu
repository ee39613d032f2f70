// Plain CUDA C++.
//   plain copies        one of each kind of work
//   plain profiler      100 kernels between cudaProfilerStart and Stop, and 200 outside
//   plain busy MS       keeps the queue full of kernels of MS milliseconds, and never ends
//   plain threads N     N threads launch and wait for ten seconds, each on a stream of its own
//   plain training S    for S seconds, two threads launch in turns, while others poll and pin
//   plain loading N     for five seconds, each launch of N threads has to load its kernel first
//   plain peer          for five seconds, a kernel waits for later ones. Fails if it waits in vain
//   plain starting MS   begins the range "window" some MS milliseconds before its context is ready
//   plain serving       uploads, replays a graph and downloads. Fails if its memory keeps growing
//   plain rare-graph    replays a graph at its start, and then not for four seconds

#include <cuda_profiler_api.h>
#include <nvtx3/nvToolsExt.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

__device__ long long nanoseconds_now() {
  long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__global__ void spin(long long nanoseconds) {
  const long long start = nanoseconds_now();
  while (nanoseconds_now() - start < nanoseconds) continue;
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

template <typename Body>
void repeat_for(int seconds, Body body) {
  const auto until = std::chrono::steady_clock::now() + std::chrono::seconds(seconds);
  while (std::chrono::steady_clock::now() < until) body();
}

cudaStream_t new_stream() {
  cudaStream_t stream;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  return stream;
}

void launch_and_wait(cudaStream_t stream) {
  const cudaLaunchConfig_t config{1, 1, 0, stream};
  launch_several(10, stream);
  for (int i = 0; i < 10; ++i) cudaLaunchKernelEx(&config, spin, 0);  // as cuBLAS launches
  if (cudaStreamSynchronize(stream) || cudaGetLastError()) abort();
}

void threads(int count) {
  std::vector<std::thread> workers;
  for (int i = 0; i < count; ++i) {
    const cudaStream_t stream = new_stream();
    workers.emplace_back([=] { repeat_for(10, [=] { launch_and_wait(stream); }); });
  }
  for (std::thread& worker : workers) worker.join();
}

void training(int seconds) {
  cudaEvent_t event;
  cudaEventCreate(&event);
  const auto poll = [=] {
    int device;
    if (cudaGetDevice(&device) || cudaEventQuery(event)) abort();
  };
  const auto pin = [] {
    void* memory;
    if (cudaMallocHost(&memory, 4096) || cudaFreeHost(memory)) abort();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  };
  std::atomic<bool> in_backward{false};
  const auto backward = [&] {
    if (in_backward) launch_several(20), in_backward = false;
  };
  std::thread helpers[] = {std::thread([=] { repeat_for(seconds, poll); }),
                           std::thread([=] { repeat_for(seconds, pin); }),
                           std::thread([=] { repeat_for(seconds + 1, backward); })};
  repeat_for(seconds, [&] {
    for (in_backward = true; in_backward;) continue;
    launch_and_wait(nullptr);
  });
  for (std::thread& helper : helpers) helper.join();
}

void load_and_launch() {
  const char* code = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry fresh(){ret;}";
  cudaLibrary_t library;
  cudaKernel_t kernel;
  if (cudaLibraryLoadData(&library, code, nullptr, nullptr, 0, nullptr, nullptr, 0) ||
      cudaLibraryGetKernel(&kernel, library, "fresh") ||
      cudaLaunchKernel(reinterpret_cast<void*>(kernel), 1, 1, nullptr) ||
      cudaStreamSynchronize(nullptr) || cudaLibraryUnload(library))
    abort();
}

void loading(int count) {
  std::vector<std::thread> workers;
  cudaFree(nullptr);
  for (int i = 0; i < count; ++i) workers.emplace_back([] { repeat_for(5, load_and_launch); });
  for (std::thread& worker : workers) worker.join();
}

__device__ volatile int sent;

__global__ void send(int message) { sent = message; }

__global__ void receive(int message, int* missed) {
  const long long start = nanoseconds_now();
  while (sent < message && nanoseconds_now() - start < 2'000'000'000) continue;
  *missed += sent < message;
}

void peer() {
  const cudaStream_t receiving = new_stream(), sending = new_stream();
  int *missed, message = 0;
  cudaMallocHost(&missed, sizeof *missed);
  *missed = 0;
  send<<<1, 1, 0, sending>>>(message);  // loading a kernel would wait for the GPU too
  launch_and_wait(sending);
  repeat_for(5, [&] {
    receive<<<1, 1, 0, receiving>>>(++message, missed);
    for (int i = 0; i < 3; ++i) launch_and_wait(sending);
    send<<<1, 1, 0, sending>>>(message);
    cudaStreamSynchronize(receiving);
  });
  if (*missed) fprintf(stderr, "%d kernels waited in vain\n", *missed), exit(1);
}

void rare_graph() {
  const cudaStream_t stream = new_stream();
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  launch_several(10, stream);
  cudaStreamEndCapture(stream, &graph);
  if (cudaGraphInstantiate(&replay, graph, 0) || cudaGraphLaunch(replay, stream)) abort();
  repeat_for(4, [=] { launch_and_wait(stream); });
  repeat_for(2, [=] { cudaGraphLaunch(replay, stream), launch_and_wait(stream); });
}

void starting(int milliseconds) {
  std::chrono::nanoseconds creation;
  for (int rehearsal = 0; rehearsal < 2; ++rehearsal) {
    const auto began = std::chrono::steady_clock::now();
    cudaFree(nullptr);
    creation = std::chrono::steady_clock::now() - began;
    cudaDeviceReset();
  }
  std::thread opener([=] {
    std::this_thread::sleep_for(creation - std::chrono::milliseconds(milliseconds));
    nvtxRangeStartA("window");
  });
  cudaFree(nullptr);
  opener.join();
  launch_several(10);
}

void serving() {
  const cudaStream_t stream = new_stream();
  char pageable[64], *pinned, *device;
  cudaMallocHost(&pinned, 64);
  cudaMalloc(&device, 128);
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  cudaMemsetAsync(device + 64, 0, 64, stream);
  launch_several(500, stream);
  cudaMemcpyAsync(device, device + 64, 64, cudaMemcpyDeviceToDevice, stream);
  cudaStreamEndCapture(stream, &graph);
  if (cudaGraphInstantiate(&replay, graph, 0)) abort();
  const auto kilobytes_after = [&](int requests) {
    while (requests--) {
      cudaMemcpyAsync(device, pinned, 64, cudaMemcpyHostToDevice, stream);
      cudaGraphLaunch(replay, stream);
      if (cudaMemcpyAsync(pageable, device, 64, cudaMemcpyDeviceToHost, stream)) abort();
    }
    long pages, resident;
    if (!(std::ifstream("/proc/self/statm") >> pages >> resident)) abort();
    return resident * getpagesize() / 1000;
  };
  const long warm = kilobytes_after(2000), growth = kilobytes_after(6000) - warm;
  if (growth > 15'000) fprintf(stderr, "grew by %ld kB\n", growth), exit(1);
}

int main(int, char** arguments) {
  const std::string mode = arguments[1];
  if (mode == "copies") copies();
  if (mode == "profiler") profiler();
  if (mode == "threads") threads(atoi(arguments[2]));
  if (mode == "training") training(atoi(arguments[2]));
  if (mode == "loading") loading(atoi(arguments[2]));
  if (mode == "peer") peer();
  if (mode == "starting") starting(atoi(arguments[2]));
  if (mode == "serving") serving();
  if (mode == "rare-graph") rare_graph();
  if (mode == "busy") {
    cudaFree(nullptr);
    puts("started");
    fflush(stdout);
    for (;;) spin<<<1, 1>>>(atof(arguments[2]) * 1e6);
  }
  return cudaDeviceSynchronize() || cudaDeviceReset();
}
