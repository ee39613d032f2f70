// Keeps launches, and the loading of kernels, out for the moment in which CUPTI is switched off.
//
// A thread that is inside a launch at that moment may never get a kernel record again. CUPTI 12.8,
// 13.0 and 13.5 all do that to a context that was created while they were on.
#pragma once

#include <unistd.h>

#include <atomic>
#include <utility>

#include "guest.h"

namespace gpulab {

class LaunchGate {
 public:
  void enter() {
    if (std::exchange(is_inside_, true)) return;
    for (++threads_inside_; is_shut_; ++threads_inside_) {
      --threads_inside_;
      while (is_shut_) usleep(kPollMicroseconds);
    }
  }

  // A launch that began before it was hooked leaves without having entered.
  void leave() {
    if (std::exchange(is_inside_, false)) --threads_inside_;
  }

  // Gives up if a launch does not return soon. It may be waiting for room in the GPU's queue, and
  // the GPU for a launch that is being kept out.
  bool try_lock() {
    is_shut_ = true;
    for (const int64_t deadline = now_ns() + kLongestWaitNs; threads_inside_;) {
      if (now_ns() > deadline) return is_shut_ = false;
      usleep(kPollMicroseconds);
    }
    return true;
  }
  void unlock() { is_shut_ = false; }

 private:
  static constexpr int kPollMicroseconds = 20;
  static constexpr int64_t kLongestWaitNs = 5'000'000;

  static inline thread_local bool is_inside_ = false;
  std::atomic<int> threads_inside_{0};
  std::atomic<bool> is_shut_{false};
};

}  // namespace gpulab
