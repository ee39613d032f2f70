// 64-bit keys for things that are described once and then referred to by number.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace gpulab {

inline uint64_t mix(uint64_t key, uint64_t value) {
  const __uint128_t product = __uint128_t{key ^ 0x9e3779b97f4a7c15} * (value ^ 0xd1b54a32d192ed03);
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

inline uint64_t mix(uint64_t key, std::string_view bytes) {
  key = mix(key, bytes.size());
  uint64_t words[2];
  for (; bytes.size() >= sizeof words; bytes.remove_prefix(sizeof words)) {
    memcpy(words, bytes.data(), sizeof words);
    key = mix(key ^ words[0], words[1]);
  }
  words[0] = words[1] = 0;
  if (!bytes.empty()) memcpy(words, bytes.data(), bytes.size());
  return mix(key ^ words[0], words[1]);
}

template <typename... Parts>
uint64_t key_of(const Parts&... parts) {
  uint64_t key = 0;
  ((key = mix(key, parts)), ...);
  return key;
}

}  // namespace gpulab
