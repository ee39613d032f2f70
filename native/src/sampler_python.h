// Reads every thread's Python frames from another thread, which takes no lock and no GIL.
//
// The frames change while they are read. Everything is copied out with a system call and checked,
// and a stack that does not hold together is dropped.
#pragma once

#include <pthread.h>

#include <memory>
#include <unordered_map>
#include <vector>

#include "sampler_memory.h"
#include "stack.h"

namespace gpulab {

struct PythonCode {
  std::string file, function, line_table;
  int first_line, first_offset, size;
  uint64_t identity;
};

class SampledStack final : public StackSource {
 public:
  uint64_t fingerprint() const override { return fingerprint_; }
  std::vector<Frame> frames() const override;
  bool empty() const { return places_.empty(); }

 private:
  friend class PythonThreads;

  std::vector<std::pair<std::shared_ptr<const PythonCode>, int>> places_;  // with byte offsets
  uint64_t fingerprint_ = 0;
  bool has_line_pairs_ = false;
};

struct PythonThread {
  Address state;
  Address pthread;
  bool holds_gil;
};

class PythonThreads {
 public:
  // The caller holds the GIL. Throws if this interpreter, or its memory, cannot be read.
  PythonThreads();

  std::vector<PythonThread> list();
  bool read_stack(const PythonThread& thread, int64_t now, SampledStack& stack);
  bool is_in_gil(uintptr_t futex) const;

 private:
  struct KnownCode {
    std::shared_ptr<const PythonCode> code;
    uint64_t header;  // what tells it from a later one at the same address
    int64_t checked;
  };

  void find_gil(Address state);
  std::shared_ptr<const PythonCode> code_at(Address code, int64_t now);
  std::shared_ptr<const PythonCode> read_code(Address header) const;
  bool read_text(Address object, std::string& out) const;

  std::optional<PythonLayout> layout_;
  const Address code_type_ = symbol<Address>("PyCode_Type");
  Address (*const first_thread_)(Address) = symbol<Address (*)(Address)>(  //
      "PyInterpreterState_ThreadHead");
  Address interpreter_ = nullptr;
  Address gil_ = nullptr;
  int pthread_at_ = 0;
  Snapshot memory_;
  std::unordered_map<Address, KnownCode> codes_;
};

}  // namespace gpulab
