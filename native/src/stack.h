// The calling thread's stack, in a cheap form for every call and a full form for new ones.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace gpulab {

// Deeper stacks keep their innermost frames.
constexpr int kMaxFrames = 256;

struct Frame {
  std::string file;
  std::string function;
  int line;
};

class StackSource {
 public:
  virtual ~StackSource() = default;

  // Equal fingerprints mean equal frames. Takes no lock and allocates nothing.
  virtual uint64_t fingerprint() const = 0;

  // Innermost first.
  virtual std::vector<Frame> frames() const = 0;

  virtual std::string name() const { return ""; }
};

// Yields no frames in a program with no Python, or with an interpreter of unknown layout.
std::unique_ptr<StackSource> python_stacks();
std::unique_ptr<StackSource> native_stacks();

class NoStacks : public StackSource {
 public:
  explicit NoStacks(std::string reason) : reason_(std::move(reason)) {}
  uint64_t fingerprint() const override { return 0; }
  std::vector<Frame> frames() const override { return {}; }
  std::string name() const override { return "none: " + reason_; }

 private:
  const std::string reason_;
};

}  // namespace gpulab
