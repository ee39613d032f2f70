#include "format.h"

namespace gpulab {
namespace {

constexpr uint32_t kFormatVersion = 1;
constexpr uint32_t kDefinitionsFirst[] = {1, 2, 3, 4, 15, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 16};

constexpr std::array<uint32_t, 256> kCrcTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0xedb88320 : 0);
    table[byte] = crc;
  }
  return table;
}();

uint32_t crc32(std::string_view bytes) {
  uint32_t crc = ~0u;
  for (const unsigned char byte : bytes) crc = kCrcTable[(crc ^ byte) & 0xff] ^ (crc >> 8);
  return ~crc;
}

void append_u32(std::string& out, uint32_t value) {
  for (int shift = 0; shift < 32; shift += 8) out.push_back(static_cast<char>(value >> shift));
}

}  // namespace

std::array<std::string_view, 16> Batch::payloads() const {
  return {strings,        frames.bytes(),   sites.bytes(),        shapes.bytes(),
          facts.bytes(),  devices.bytes(),  calls.bytes(),        kernels.bytes(),
          copies.bytes(), memsets.bytes(),  range_begins.bytes(), range_ends.bytes(),
          losses.bytes(), timeline.bytes(), captures.bytes(),     samples.bytes()};
}

size_t Batch::size() const {
  size_t total = 0;
  for (const std::string_view payload : payloads()) total += payload.size();
  return total;
}

std::string Batch::encode() const {
  std::string out;
  out.reserve(size() + payloads().size() * 3 * sizeof(uint32_t));
  const auto tables = payloads();
  for (const uint32_t table : kDefinitionsFirst) {
    const std::string_view payload = tables[table - 1];
    if (payload.empty()) continue;
    const size_t chunk = out.size();
    append_u32(out, table);
    append_u32(out, static_cast<uint32_t>(payload.size()));
    out += payload;
    append_u32(out, crc32(std::string_view(out).substr(chunk)));
  }
  return out;
}

std::string file_header() {
  std::string out = "GPULABTR";
  append_u32(out, kFormatVersion);
  return out;
}

}  // namespace gpulab
