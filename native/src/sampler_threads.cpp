#include "sampler_threads.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "sampler_memory.h"

namespace gpulab {
namespace {

constexpr size_t kPthreadBytes = 1024;  // as far as its ID
// Linux makes a thread's CPU clock from its ID in this way.
constexpr int kClockShift = 3, kThreadClock = 6;
constexpr int64_t kLongestDebt = 50'000'000;

bool is_sleep(long call, unsigned long first_argument) {
#ifdef SYS_select
  if (call == SYS_select) return first_argument == 0;
#endif
  return call == SYS_nanosleep || call == SYS_clock_nanosleep ||
         (call == SYS_pselect6 && first_argument == 0);
}

}  // namespace

// The C library reads the ID out of a copy as readily as out of a thread that may be ending.
long OsThread::id_of(Address pthread) {
  alignas(64) char copy[kPthreadBytes];
  clockid_t clock = 0;
  if (!read_safely(pthread, copy, sizeof copy) ||
      pthread_getcpuclockid(reinterpret_cast<pthread_t>(copy), &clock))
    return 0;
  return ~(clock >> kClockShift);
}

OsThread::OsThread(long id) : id_(id), name_(read("comm")) {
  if (!name_.empty()) name_.pop_back();
}

// No descriptor stays open: the program may close or reuse those that it does not know of.
std::string OsThread::read(const char* file) const {
  char path[64], text[256];
  snprintf(path, sizeof path, "/proc/self/task/%ld/%s", id_, file);
  const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return "";
  const ssize_t length = ::read(descriptor, text, sizeof text);
  close(descriptor);
  return std::string(text, std::max<ssize_t>(0, length));
}

bool OsThread::has_run() {
  if (!was_blocked_) return true;
  timespec time{};
  clock_gettime(~static_cast<unsigned>(id_) << kClockShift | kThreadClock, &time);
  const int64_t cpu_ns = time.tv_sec * 1'000'000'000LL + time.tv_nsec;
  return std::exchange(cpu_ns_, cpu_ns) != cpu_ns;
}

ThreadState OsThread::state(int64_t elapsed) {
  const std::string text = read("syscall");
  long call = 0;
  unsigned long argument = 0;
  was_blocked_ = sscanf(text.c_str(), "%ld %lx", &call, &argument) == 2;
  if (text.empty()) return {"", 0};
  if (!was_blocked_) return {waits_for_core(elapsed) ? "core" : "running", 0};
  if (call == SYS_futex) return {"blocked", argument};
  return {is_sleep(call, argument) ? "sleep" : "io", 0};
}

// The kernel counts a wait for a core once it is over. The next samples then stand for it.
bool OsThread::waits_for_core(int64_t elapsed) {
  long long queued = 0;
  if (sscanf(read("schedstat").c_str(), "%*s %lld", &queued) != 1) return false;
  const int64_t before = std::exchange(queued_ns_, queued);
  if (before >= 0) uncounted_ns_ = std::min<int64_t>(kLongestDebt, uncounted_ns_ + queued - before);
  if (uncounted_ns_ < elapsed) return false;
  uncounted_ns_ -= elapsed;
  return true;
}

}  // namespace gpulab
