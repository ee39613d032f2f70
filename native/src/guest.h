// House rules for code that runs inside somebody else's process.
#pragma once

#include <signal.h>

#include <cerrno>
#include <cstdint>
#include <ctime>
#include <exception>
#include <string>
#include <string_view>

#define GPULAB_EXPORT extern "C" __attribute__((visibility("default")))

namespace gpulab {

inline int64_t read_clock(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}

// Unix time that never jumps, whatever is done to the system's clock. CUPTI is given it too.
inline int64_t now_ns() {
  static const int64_t boot = read_clock(CLOCK_REALTIME) - read_clock(CLOCK_MONOTONIC);
  return boot + read_clock(CLOCK_MONOTONIC);
}

// Safe in a file's name.
std::string host_name();

// Prints the first message that a process is given, on standard error, and no other.
void diagnose(std::string_view message);

// True once main has left through pthread_exit and only the caller keeps the process alive.
bool is_last_thread();

// Wraps every entry from the program: no exception escapes and errno is left as it was.
template <typename Body>
void guarded(Body&& body) {
  const int program_errno = errno;
  try {
    body();
  } catch (const std::exception& error) {
    diagnose(error.what());
  }
  errno = program_errno;
}

// Blocks this thread's signals for a scope. Threads started meanwhile keep them blocked.
class SignalsBlocked {
 public:
  SignalsBlocked();
  ~SignalsBlocked();

 private:
  sigset_t previous_;
};

}  // namespace gpulab
