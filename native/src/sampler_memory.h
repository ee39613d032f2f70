// Reads memory that other threads may change or unmap meanwhile. A bad address is only a failure.
#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "python_objects.h"

namespace gpulab {

inline bool read_safely(Address from, void* to, size_t size) {
  const iovec local{to, size}, remote{const_cast<char*>(from), size};
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == static_cast<ssize_t>(size);
}

// One look at a stack. Its frames lie close together, so a few blocks hold them all.
class Snapshot {
 public:
  void forget() { starts_ = {}; }

  // Aligned values never span two blocks. One that cannot be read is zero, and `failed` is set.
  template <typename T = Address>
  T get(Address object, int offset) {
    const uintptr_t at = reinterpret_cast<uintptr_t>(object) + offset;
    const auto start = reinterpret_cast<Address>(at & ~(kBlockBytes - 1));
    const size_t slot = at / kBlockBytes % kBlocks;
    if (!start || starts_[slot] != start)
      starts_[slot] = read_safely(start, blocks_[slot], kBlockBytes) ? start : nullptr;
    if (starts_[slot] && at % sizeof(T) == 0) return field<T>(blocks_[slot], at % kBlockBytes);
    failed = true;
    return {};
  }

  bool failed = false;

 private:
  static constexpr size_t kBlockBytes = 1024, kBlocks = 64;

  std::array<Address, kBlocks> starts_{};
  char blocks_[kBlocks][kBlockBytes];
};

}  // namespace gpulab
