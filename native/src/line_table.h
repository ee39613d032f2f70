// The line of a bytecode offset, from a copy of a code object's line table.
#pragma once

#include <cstdint>
#include <string_view>

namespace gpulab {

// Python 3.10: pairs of a length in bytes and a change of line. Zero means no line.
inline int line_in_pairs(std::string_view table, int line, int offset) {
  for (size_t at = 0; at + 1 < table.size(); at += 2) {
    const auto change = static_cast<int8_t>(table[at + 1]);
    line += change == INT8_MIN ? 0 : change;
    if ((offset -= static_cast<uint8_t>(table[at])) < 0) return change == INT8_MIN ? 0 : line;
  }
  return 0;
}

// From 3.11: only an entry's first byte has its top bit set. It holds a form and a length.
inline int line_in_locations(std::string_view table, unsigned line, int offset) {
  enum Form { kSameLine = 10, kTwoLinesOn = 12, kNoColumns, kLong, kNoLine };
  for (size_t at = 0; at < table.size(); ++at) {
    if (!(table[at] & 0x80)) continue;
    const int form = table[at] >> 3 & 15, units = (table[at] & 7) + 1;
    if (form >= kSameLine && form <= kTwoLinesOn) line += form - kSameLine;
    if (form == kNoColumns || form == kLong) {
      unsigned change = 0;
      for (size_t next = at + 1, shift = 0; next < table.size() && shift < 30; shift += 6) {
        change |= (table[next] & 63u) << shift;
        if (!(table[next++] & 64)) break;
      }
      line += change & 1 ? 0 - (change >> 1) : change >> 1;
    }
    if ((offset -= 2 * units) < 0) return form == kNoLine ? 0 : line;
  }
  return 0;
}

}  // namespace gpulab
