// A contender that launches empty kernels as fast as it can. turns.py describes the protocol.
// Usage: storm LAUNCHES CORE REQUESTS ANSWERS

#include <sched.h>

#include <chrono>
#include <cstdlib>
#include <fstream>
#include <string>

__global__ void empty() {}

long turn(int launches) {
  const auto began = std::chrono::steady_clock::now();
  for (int i = 0; i < launches; ++i) empty<<<1, 1>>>();
  if (cudaDeviceSynchronize() != cudaSuccess || cudaGetLastError() != cudaSuccess) abort();
  return std::chrono::nanoseconds(std::chrono::steady_clock::now() - began).count();
}

int main(int, char** arguments) {
  const int launches = atoi(arguments[1]);
  std::ifstream requests(arguments[3]);
  std::ofstream answers(arguments[4]);
  const long warm_up = turn(launches);

  cpu_set_t core;
  CPU_ZERO(&core);
  CPU_SET(atoi(arguments[2]), &core);
  sched_setaffinity(0, sizeof core, &core);

  answers << warm_up << std::endl;
  for (std::string line; getline(requests, line) && line == "go";)
    answers << turn(launches) << std::endl;
}
