// Keeps launches, and the loading of kernels, out for the moment in which CUPTI is switched off.
//
// A thread that is inside a launch at that moment may never get a kernel record again. CUPTI 12.8,
// 13.0 and 13.5 all do that to a context that was created while they were on.
#pragma once

#include <unistd.h>

#include <atomic>
#include <utility>

namespace gpulab {

class LaunchGate {
 public:
  void enter() {
    if (std::exchange(entered_in_, attachment_) == attachment_) return;
    ++threads_;
    while (threads_ < kLocked / 2) usleep(20);
  }

  // A launch that began before it was hooked leaves without having entered.
  void leave() {
    if (std::exchange(entered_in_, 0) == attachment_) --threads_;
  }

  // One that was under way as CUPTI was finalised never leaves.
  void start_over() {
    ++attachment_;
    threads_ = 0;
  }

  // This never waits. A launch may need room in the GPU's queue, and the GPU another launch.
  bool try_lock() {
    int none = 0;
    return threads_.compare_exchange_strong(none, kLocked);
  }
  void unlock() { threads_ -= kLocked; }

 private:
  static constexpr int kLocked = -(1 << 30);

  static inline thread_local int entered_in_ = 0;
  std::atomic<int> attachment_{1};
  std::atomic<int> threads_{0};  // inside or waiting, with kLocked added while it is locked
};

}  // namespace gpulab
