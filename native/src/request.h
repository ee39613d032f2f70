// Somebody's wish to see a program that runs on a schedule in full, for a while.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

#include "guest.h"

namespace gpulab {

// The file says until when, so tracing ends even if whoever asked has gone away.
inline bool is_requested(const std::string& path) {
  char until_ms[24] = "";
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return false;
  const bool was_read = read(file, until_ms, sizeof until_ms - 1) > 0;
  close(file);
  return was_read && read_clock(CLOCK_REALTIME) / 1'000'000 < strtoll(until_ms, nullptr, 10);
}

}  // namespace gpulab
