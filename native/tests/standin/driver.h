// A stand-in for the CUDA driver: the calls that test programs make, and what CUPTI sees of them.
#pragma once

#include <cupti.h>

#include <atomic>

struct Call {
  CUpti_CallbackId id;
  CUpti_ActivityKind work = CUPTI_ACTIVITY_KIND_INVALID;
  const char* name = "";
  int count = 1;
  uint64_t gpu_ns = 1000;
  uint64_t bytes = 0;
  uint8_t copy[3] = {};  // kind, from, to
  CUresult result = CUDA_SUCCESS;
  uintptr_t stream = 0;
  uint32_t context = 0;
};

extern "C" {
extern std::atomic<void (*)(const Call&)> standin_observer;
extern std::atomic<bool> standin_is_starting, standin_is_creating_context;

void standin_init();
void standin_create_context();
void standin_launch(const char* name, uint64_t gpu_ns);
void standin_launch_on(int stream, int context, bool is_extended);
void standin_begin_capture();
void standin_failed_launch();
void standin_graph(const char* name, int kernels);
void standin_copy(int kind, int from, int to, uint64_t bytes);
void standin_slow_copy();
void standin_slow_memset();
void standin_memset(uint64_t bytes);
void standin_capture(int place);
void standin_free(uint64_t ns);
void standin_sync();
void standin_poll(uint64_t ns);
void standin_profiler(int on);
int standin_push(const char* name);
int standin_pop();
}
