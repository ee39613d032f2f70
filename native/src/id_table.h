// From 64-bit keys to the numbers that a segment knows them by: one memory access, mostly.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace gpulab {

class IdTable {
 public:
  // Zero if the key is unknown.
  uint32_t find(uint64_t key) const { return slots_[slot_of(key)].id; }

  void set(uint64_t key, uint32_t id) {
    if (++size_ * 2 > slots_.size()) {
      for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(slots_.size() * 2))) {
        if (slot.id) slots_[slot_of(slot.key)] = slot;
      }
    }
    slots_[slot_of(key)] = {key, id};
  }

  size_t size() const { return size_; }

 private:
  struct Slot {
    uint64_t key;
    uint32_t id;
  };

  // Keys are hashes already, and the number of slots is a power of two.
  size_t slot_of(uint64_t key) const {
    size_t at = key & (slots_.size() - 1);
    while (slots_[at].id && slots_[at].key != key) at = (at + 1) & (slots_.size() - 1);
    return at;
  }

  std::vector<Slot> slots_ = std::vector<Slot>(256);
  size_t size_ = 0;
};

}  // namespace gpulab
