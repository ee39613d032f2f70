// Turns events from any thread into the next batch for the file.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "format.h"
#include "id_table.h"
#include "spin_lock.h"
#include "stack.h"

namespace gpulab {

struct Span {
  int64_t start;
  int64_t end;
  uint64_t correlation;
};

struct Stream {
  uint32_t device;
  uint32_t id;
};

struct KernelShape {
  std::string_view name;
  Stream stream;
  int grid[3];
  int block[3];
  int registers;
  int shared_bytes;
  bool in_graph;
};

struct Copy {
  Stream stream;
  uint64_t bytes;
  uint8_t kind, from, to;  // CUPTI's codes
};

struct Sample {
  int64_t time, duration;
  long thread;
  std::string_view thread_name, state;
  bool holds_gil;
};

struct Device {
  uint32_t id;
  std::string name;
  std::string uuid;
  uint64_t memory_bytes;
  uint32_t multiprocessors, major, minor;
};

// Its lock is the innermost: nothing is called under it that could call back or wait.
class Recorder {
 public:
  // `wake_writer` is called when the batch should be taken ahead of time.
  explicit Recorder(std::function<void()> wake_writer) : wake_writer_(std::move(wake_writer)) {}

  // `api` must outlive the recorder.
  void call(const Span& span, SiteKind kind, const std::string& api, const StackSource& stacks);
  // `captured` is the stack that put the kernel in its graph. Its fingerprint is zero if unknown.
  void kernel(const Span& span, const KernelShape& shape, const StackSource& captured);
  void sample(const Sample& sample, const StackSource& stack);
  void copy(const Span& span, const Copy& copy);
  void memset(const Span& span, Stream stream, uint64_t bytes);
  void range_begin(uint64_t range, std::string_view domain, std::string_view name);
  void range_end(uint64_t range);

  void device(const Device& device);
  void fact(const std::string& key, const std::string& value);
  void moment(Moment moment);
  void lose(Loss reason, int64_t count);

  void wake_writer() const { wake_writer_(); }
  bool needs_new_segment();

  // With `ends_segment`, later batches repeat whatever they refer to, so that they stand alone.
  Batch take(bool ends_segment);
  // Once a segment has ended: the next is the first of another trace.
  void start_over();

 private:
  enum Catalogue { kStrings, kFrames, kSites, kShapes, kCatalogues };

  // Encoding is left to the writer: its branches cost more than all the rest of a call's record.
  struct Call {
    Span span;
    uint32_t site;
  };

  bool admit();
  bool admit_after_measuring();
  void call_from_new_site(const Span& span, uint64_t key, SiteKind kind, const std::string& api,
                          const StackSource& stacks);
  std::vector<Frame> frames_if_new(uint64_t key, const StackSource& stack,
                                   std::unique_lock<SpinLock>& lock);
  uint32_t assign(Catalogue catalogue, uint64_t key);
  uint32_t string_id(std::string_view text);
  uint32_t stack_id(const std::vector<Frame>& frames);
  uint32_t define_site(uint64_t key, SiteKind kind, std::string_view name, std::string_view domain,
                       const std::vector<Frame>& frames);
  void describe_process();

  const std::function<void()> wake_writer_;
  SpinLock mutex_;
  bool writer_woken_ = false;
  IdTable ids_;
  std::vector<Call> calls_;
  Batch batch_;
  std::vector<Call> taken_calls_;  // the writer's own; the two swap, and so keep their memory

  std::array<uint32_t, kCatalogues> last_id_{};

  std::map<std::string, std::string> facts_;
  std::map<uint32_t, Device> devices_;
  bool description_stale_ = false;
  std::array<int64_t, static_cast<size_t>(Loss::kCount)> losses_{};
  int64_t segment_ = 0;
  int64_t records_taken_ = 0;
  bool window_open_ = false;
};

// A forked child starts with its parent's thread-local values.
void forget_thread_id();

}  // namespace gpulab
