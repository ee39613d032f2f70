// What PyTorch's autograd is doing on this thread, read through three symbols of libtorch.
#pragma once

#include <cstdint>
#include <optional>

namespace gpulab {

// Autograd numbers its nodes in the order in which each thread makes them.
struct NodeNumber {
  uint64_t thread;
  uint64_t sequence;
};

class Autograd {
 public:
  Autograd();

  // False in a process without PyTorch. Nothing else may be called then.
  explicit operator bool() const { return peek_ && thread_ && current_node_; }
  // The numbers that this thread's next node will get.
  uint64_t next_sequence() const { return peek_(); }
  uint64_t thread() const { return thread_(); }
  // The node whose backward function this thread is running.
  std::optional<NodeNumber> running() const;

 private:
  struct NodePointer;

  uint64_t (*peek_)() = nullptr;
  uint64_t (*thread_)() = nullptr;
  NodePointer (*current_node_)() = nullptr;
};

}  // namespace gpulab
