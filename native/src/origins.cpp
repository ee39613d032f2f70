#include "origins.h"

#include <algorithm>
#include <utility>

#include "hash.h"

namespace gpulab {
namespace {

constexpr size_t kForwardNodes = 1 << 17;
constexpr uint64_t kStackBits = 0xffffff;
static_assert(KeptStacks::kMostFrames <= kStackBits);
// Views launch nothing, so their nodes take the stack of the next launch. More than this many are
// from before the capture.
constexpr uint64_t kMostViews = 16;
// AccumulateGrad has no forward operator. It goes with the node that made its gradient.
constexpr uint64_t kAccumulateGrad = UINT64_MAX;
constexpr size_t kGraphNodesAGeneration = 120'000;

thread_local uint64_t noted_up_to = 0;
thread_local uint32_t latest_forward = 0;

size_t slot_of(NodeNumber node) { return (node.sequence + node.thread * 40'503) % kForwardNodes; }
uint64_t tag_of(NodeNumber node) { return key_of(node.thread, node.sequence) & ~kStackBits; }

}  // namespace

Origin::Origin(const StackSource* own, const KeptStacks& kept, uint32_t earlier)
    : own_(own),
      kept_(kept),
      earlier_(earlier),
      fingerprint_(own ? own->fingerprint() + earlier : earlier) {}

std::vector<Frame> Origin::frames() const {
  if (!own_) return kept_.frames(earlier_);
  std::vector<Frame> frames = own_->frames();
  if (!earlier_) return frames;
  // Where the caller of backward() runs the node itself, the forward stack replaces the caller's.
  const auto starts_it = [](const Frame& f) { return f.function == "_engine_run_backward"; };
  frames.erase(std::find_if(frames.begin(), frames.end(), starts_it), frames.end());
  frames.push_back({"", "(backward)", 0});
  for (Frame& frame : kept_.frames(earlier_)) frames.push_back(std::move(frame));
  frames.resize(std::min<size_t>(frames.size(), kMaxFrames));
  return frames;
}

Origins::Origins(std::unique_ptr<StackSource> stacks)
    : stacks_(std::move(stacks)),
      follows_autograd_(autograd_ && stacks_->name().find("python") == 0),
      forward_(follows_autograd_ ? new std::atomic<uint64_t>[kForwardNodes]() : nullptr) {}

Origin Origins::of_this_call() {
  if (!follows_autograd_) return {stacks_.get(), kept_, 0};
  const Origin origin(stacks_.get(), kept_, forward_stack());
  note_new_nodes(origin);
  return origin;
}

uint32_t Origins::forward_stack() const {
  const auto node = autograd_.running();
  if (!node) return 0;
  if (node->sequence == kAccumulateGrad) return latest_forward;
  const uint64_t noted = forward_[slot_of(*node)].load(std::memory_order_relaxed);
  return latest_forward = (noted & ~kStackBits) == tag_of(*node) ? noted & kStackBits : 0;
}

// An operator makes its node before it launches anything.
void Origins::note_new_nodes(const Origin& origin) {
  const uint64_t next = autograd_.next_sequence();
  const uint64_t first = std::exchange(noted_up_to, next);
  if (next <= first) return;
  const uint32_t stack = kept_.keep(origin);
  NodeNumber node{autograd_.thread(), next - first > kMostViews ? next - 1 : first};
  for (; node.sequence < next; ++node.sequence)
    forward_[slot_of(node)].store(tag_of(node) | stack, std::memory_order_relaxed);
}

void Origins::note_graph_node(uint64_t node) { set_graph_node(node, kept_.keep(of_this_call())); }

void Origins::note_clone(uint64_t node, uint64_t original) {
  set_graph_node(node, find_graph_node(original));
}

Origin Origins::of_graph_node(uint64_t node) const {
  return {nullptr, kept_, node ? find_graph_node(node) : 0};
}

uint32_t Origins::find_graph_node(uint64_t node) const {
  const std::lock_guard lock(graph_mutex_);
  const uint32_t stack = graph_nodes_.find(key_of(node));
  return stack ? stack : older_graph_nodes_.find(key_of(node));
}

void Origins::set_graph_node(uint64_t node, uint32_t stack) {
  const std::lock_guard lock(graph_mutex_);
  if (graph_nodes_.size() == kGraphNodesAGeneration)
    older_graph_nodes_ = std::exchange(graph_nodes_, {});
  if (stack) graph_nodes_.set(key_of(node), stack);
}

}  // namespace gpulab
