// The buffers that CUPTI fills with GPU work, and the records in them.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "correlations.h"
#include "cupti_library.h"
#include "origins.h"
#include "recorder.h"
#include "window.h"

namespace gpulab {

class Activity {
 public:
  Activity(const CuptiLibrary& cupti, Recorder& recorder, const Window& window,
           const Correlations& correlations, const Origins& origins);

  void lend(uint8_t** buffer, size_t* size);
  void take_back(uint8_t* buffer, size_t filled);
  void read_returned();
  // Some CUPTIs cannot be switched off, and go on filling buffers.
  void stop_reading() { is_reading_ = false; }
  void count_dropped();
  bool has_lent() const { return has_lent_; }
  // By the work that has been read. Only the reader may ask.
  bool has_seen_a_graph() const { return has_seen_a_graph_; }
  bool has_several_gpus() const { return has_several_gpus_; }

  // drained() turns true once every buffer that is out at mark() has been read.
  void mark();
  bool drained();

 private:
  struct Loan {
    size_t size;
    uint64_t marks_before;
  };

  void resize_for(size_t filled, int64_t gpu_time);
  void recycle(uint8_t* buffer);

  // Returns the GPU time of the record.
  int64_t read(const CUpti_Activity& record);
  template <typename Record, typename Keep>
  int64_t read_work(const CUpti_Activity& record, Keep keep);

  const CuptiLibrary& cupti_;
  Recorder& recorder_;
  const Window& window_;
  const Correlations& correlations_;
  const Origins& origins_;
  std::atomic<size_t> next_size_;
  std::atomic<bool> has_lent_{false};
  std::atomic<bool> is_reading_{true};
  std::optional<uint32_t> first_gpu_;
  bool has_seen_a_graph_ = false;
  bool has_several_gpus_ = false;

  std::mutex mutex_;  // never held while calling CUPTI, which may be waiting for a buffer
  std::unordered_map<uint8_t*, Loan> loans_;
  std::vector<std::pair<uint8_t*, size_t>> returned_;
  std::vector<uint8_t*> spares_;
  size_t lent_bytes_ = 0;
  uint64_t marks_ = 0;
};

}  // namespace gpulab
