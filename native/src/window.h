// Whether the program is being captured now, and which launches were.
//
// GPU work finishes after its launch, and CUPTI cannot be switched off while a graph is in flight
// without corrupting that graph's records. So CUPTI stays on a little longer than the window, and
// a GPU record is kept if its launch fell inside one.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>

#include "recorder.h"

namespace gpulab {

class Window {
 public:
  Window(Recorder& recorder, bool always_open);

  // Openings nest.
  void open();
  void close();
  void close_for_good();

  // Zero while closed, else a number that tells this window from its neighbours.
  uint16_t serial() const { return serial_.load(std::memory_order_relaxed); }

  // Asked as a call begins. If true, the call's GPU work is covered from then on. A call that
  // `starts_work` is then under way, until it leaves.
  bool admit(uint64_t correlation, bool starts_work) {
    return always_open_ || decide(correlation, starts_work);
  }
  void leave() {
    if (!always_open_) --under_way_;
  }
  bool covers(uint64_t correlation) const;

  // In the latest window.
  bool had_calls() const;

  // Once the latest window is closed and its last call has returned: a number that changes with
  // each window, and with each call that joins one late.
  std::optional<uint64_t> finished() const;

  // A call gets its number some time before it is seen, and can so join a window that has closed.
  // This ends that, if `finished` is still the answer of finished().
  bool seal(uint64_t finished);

 private:
  struct Launches {
    uint64_t first, last;
  };

  bool decide(uint64_t correlation, bool starts_work);
  bool is_admitted(uint64_t correlation) const;

  Recorder& recorder_;
  const bool always_open_;
  std::atomic<uint16_t> serial_{0};
  std::atomic<int> under_way_{0};

  mutable std::mutex mutex_;
  int depth_ = 0;
  bool may_open_ = true;
  uint64_t openings_ = 0;
  uint64_t latecomers_ = 0;
  bool has_launches_ = false;
  bool is_sealed_ = false;
  std::deque<Launches> admitted_;
  uint64_t floor_ = 0;  // the lowest number that may still join a window
};

}  // namespace gpulab
