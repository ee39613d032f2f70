// CUPTI numbers every API call with 32 bits. A busy server runs out of them in hours, and they
// start over when CUPTI is attached again. These are 64 bits and never repeat in a process.
#pragma once

#include <atomic>
#include <cstdint>

namespace gpulab {

class Correlations {
 public:
  // For a call that is being made now.
  uint64_t advance(uint32_t id) {
    const uint64_t wide = widen(id);
    latest_.store(wide, std::memory_order_relaxed);
    return wide;
  }

  // For a recent call: the nearest number with these low bits.
  uint64_t widen(uint32_t id) const {
    const uint64_t latest = latest_.load(std::memory_order_relaxed);
    return latest + static_cast<int32_t>(id - static_cast<uint32_t>(latest));
  }

  void start_over() { latest_ += uint64_t{2} << 32; }

 private:
  std::atomic<uint64_t> latest_{0};
};

}  // namespace gpulab
