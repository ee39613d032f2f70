// The stack that explains a piece of GPU work, which is not always that of its launch.
//
// A backward kernel gets the forward stack that made its autograd node. A kernel in a CUDA graph
// gets the stack that captured it.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "autograd.h"
#include "id_table.h"
#include "kept_stacks.h"
#include "stack.h"

namespace gpulab {

// The calling thread's frames, a kept stack, or the former inside the backward pass of the latter.
class Origin final : public StackSource {
 public:
  Origin(const StackSource* own, const KeptStacks& kept, uint32_t earlier);
  uint64_t fingerprint() const override { return fingerprint_; }
  std::vector<Frame> frames() const override;

 private:
  const StackSource* own_;
  const KeptStacks& kept_;
  uint32_t earlier_;
  uint64_t fingerprint_;
};

class Origins {
 public:
  explicit Origins(std::unique_ptr<StackSource> stacks);

  std::string name() const { return stacks_->name(); }
  Origin of_this_call();

  void note_graph_node(uint64_t node);
  void note_clone(uint64_t node, uint64_t original);
  Origin of_graph_node(uint64_t node) const;

 private:
  uint32_t forward_stack() const;
  void note_new_nodes(const Origin& origin);
  uint32_t find_graph_node(uint64_t node) const;
  void set_graph_node(uint64_t node, uint32_t stack);

  const std::unique_ptr<StackSource> stacks_;
  const Autograd autograd_;
  const bool follows_autograd_;
  KeptStacks kept_;
  // The latest autograd nodes: in each word, a hash of a node's number and its stack.
  const std::unique_ptr<std::atomic<uint64_t>[]> forward_;
  mutable std::mutex graph_mutex_;
  IdTable graph_nodes_, older_graph_nodes_;
};

}  // namespace gpulab
