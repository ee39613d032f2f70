// Stacks that are needed long after their thread has moved on. They outlive the trace's files.
#pragma once

#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "hash.h"
#include "id_table.h"
#include "stack.h"

namespace gpulab {

class KeptStacks {
 public:
  static constexpr uint32_t kMostFrames = 50'000;

  // Returns the stack's number. That is zero if it is empty, or if there is no room for it.
  uint32_t keep(const StackSource& stack) {
    const uint64_t key = key_of(kStack, stack.fingerprint());
    std::unique_lock lock(mutex_);
    if (const uint32_t known = ids_.find(key)) return known;
    if (ids_.size() + 3 * kMaxFrames > kMostFrames) return 0;
    lock.unlock();
    const std::vector<Frame> frames = stack.frames();
    lock.lock();
    uint32_t caller = 0;
    for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
      const Link link{caller, text_id(frame->file), text_id(frame->function), frame->line};
      caller = id_in(links_, key_of(kLink, caller, link.file, link.function, link.line), link);
    }
    if (caller) ids_.set(key, caller);
    return caller;
  }

  // Innermost first.
  std::vector<Frame> frames(uint32_t id) const {
    const std::lock_guard lock(mutex_);
    std::vector<Frame> frames;
    for (; id; id = links_[id - 1].caller) {
      const Link& link = links_[id - 1];
      frames.push_back({texts_[link.file - 1], texts_[link.function - 1], link.line});
    }
    return frames;
  }

 private:
  enum Kind { kStack, kLink, kText };

  struct Link {
    uint32_t caller, file, function;
    int line;
  };

  uint32_t text_id(const std::string& text) { return id_in(texts_, key_of(kText, text), text); }

  template <typename Value>
  uint32_t id_in(std::deque<Value>& values, uint64_t key, const Value& value) {
    if (const uint32_t id = ids_.find(key)) return id;
    values.push_back(value);
    ids_.set(key, values.size());
    return values.size();
  }

  mutable std::mutex mutex_;
  IdTable ids_;
  std::deque<Link> links_;
  std::deque<std::string> texts_;
};

}  // namespace gpulab
