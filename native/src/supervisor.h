// Talks to whoever supervises the program, through empty files in a folder.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

namespace gpulab {

class Supervisor {
 public:
  Supervisor(std::string folder, int64_t steps) : folder_(std::move(folder)), steps_(steps) {}

  // Whether this range is a thread's outermost step. The first one leaves began-PID.
  bool begin_step(std::string_view name);
  // The last that was asked for leaves enough-PID, unless the hook has left counting-PID.
  void end_step();

  // Writes which step has begun, if that is news. Only the writer thread calls this.
  void tell_progress();

  // The supervisor is about to end the program, which is then not a crash.
  bool is_ending() const;

 private:
  std::string path_of(const char* kind) const;
  void mark(const char* kind) const;

  const std::string folder_;
  const int64_t steps_;
  std::atomic<int64_t> begun_{0};
  std::atomic<int64_t> ended_{0};
  int64_t told_ = 0;
};

}  // namespace gpulab
