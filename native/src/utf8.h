#pragma once

#include <cstdint>
#include <string>

namespace gpulab {

inline void append_utf8(std::string& out, uint32_t point) {
  const int tail = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  const uint32_t lead = tail ? 0xff00u >> (tail + 1) : 0;
  out.push_back(static_cast<char>(lead | point >> 6 * tail));
  for (int left = tail - 1; left >= 0; --left)
    out.push_back(static_cast<char>(0x80 | (point >> 6 * left & 0x3f)));
}

}  // namespace gpulab
