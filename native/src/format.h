// The trace file format, as docs/reference/trace-format.md defines it. gpulab/readers/segment.py
// reads it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace gpulab {

enum class SiteKind : uint8_t {
  kNone,
  kLaunch,
  kCopy,
  kMemset,
  kSync,
  kRange,
  kMemory,
  kLoad,
  kSample
};
enum class Moment { kAlive, kOpened, kClosed, kExited };
enum class Loss { kQueueFull, kCuptiDropped, kUnfinished, kDiskCap, kCount };

// Rows of zigzag varints. The first kDeltas columns hold the difference from the row above.
template <size_t kColumns, size_t kDeltas = 0>
class Table {
 public:
  template <typename... Values>
  void add(Values... values) {
    static_assert(sizeof...(values) == kColumns);
    const uint64_t row[] = {static_cast<uint64_t>(values)...};
    char encoded[kColumns * 10];
    char* out = encoded;
    for (size_t column = 0; column < kColumns; ++column) {
      uint64_t value = row[column] - above_[column];
      if (column < kDeltas) above_[column] = row[column];
      value = (value << 1) ^ (0 - (value >> 63));
      for (; value >= 0x80; value >>= 7) *out++ = static_cast<char>(value | 0x80);
      *out++ = static_cast<char>(value);
    }
    bytes_.append(encoded, out - encoded);
  }

  std::string_view bytes() const { return bytes_; }

 private:
  std::array<uint64_t, kColumns> above_{};
  std::string bytes_;
};

// What was recorded between two writes. Each table becomes one chunk, numbered in this order.
struct Batch {
  int64_t events = 0;

  std::string strings;       // each ends in NUL
  Table<4> frames;           // caller, file, function, line
  Table<6> sites;            // kind, thread, thread name, name, domain, frame
  Table<12> shapes;          // name, device, stream, grid xyz, block xyz, registers, shared, graph
  Table<2> facts;            // key, value
  Table<7> devices;          // device, name, UUID, memory, multiprocessors, major, minor
  Table<4, 2> calls;         // start, correlation, duration, site
  Table<4, 2> kernels;       // start, correlation, duration, shape
  Table<9, 2> copies;        // start, correlation, duration, device, stream, bytes, kind, from, to
  Table<6, 2> memsets;       // start, correlation, duration, device, stream, bytes
  Table<3, 2> range_begins;  // time, range, site
  Table<2, 2> range_ends;    // time, range
  Table<2> losses;           // reason, count since the process began
  Table<2> timeline;         // time, moment
  Table<2> captures;         // shape, frame
  Table<4, 1> samples;       // time, duration, site, holds the GIL

  size_t size() const;
  std::string encode() const;

 private:
  std::array<std::string_view, 16> payloads() const;
};

std::string file_header();

}  // namespace gpulab
