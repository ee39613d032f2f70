// What the kernel says that a thread of this process is doing.
#pragma once

#include <cstdint>
#include <string>

#include "python_objects.h"

namespace gpulab {

struct ThreadState {
  // As docs/reference/trace-format.md lists them; empty if the kernel does not tell.
  const char* name;
  uintptr_t futex;  // that it waits on
};

class OsThread {
 public:
  explicit OsThread(long id);

  // Zero if that thread has ended.
  static long id_of(Address pthread);

  const std::string& name() const { return name_; }
  // False if it was blocked at the last look and has not run since.
  bool has_run();
  // `elapsed` is the time since the last look.
  ThreadState state(int64_t elapsed);

 private:
  std::string read(const char* file) const;
  bool waits_for_core(int64_t elapsed);

  const long id_;
  std::string name_;
  bool was_blocked_ = false;
  int64_t cpu_ns_ = 0;
  int64_t queued_ns_ = -1, uncounted_ns_ = 0;
};

}  // namespace gpulab
