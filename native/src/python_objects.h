// Reads CPython's objects without calling into it.
#pragma once

#include <dlfcn.h>

#include <cstring>
#include <string>
#include <string_view>

#include "python_layout.h"
#include "utf8.h"

namespace gpulab {

using Address = const char*;

template <typename T = Address>
T field(Address object, int offset) {
  T value;
  memcpy(&value, object + offset, sizeof value);
  return value;
}

template <typename T>
T symbol(const char* name) {
  return reinterpret_cast<T>(dlsym(RTLD_DEFAULT, name));
}

struct PythonBuild {
  const PythonLayout* layout;  // null if its stacks cannot be read
  std::string name;            // its version, or else why not
};

inline PythonBuild this_python() {
  const auto get_version = symbol<const char* (*)()>("Py_GetVersion");
  const auto code_type = symbol<Address>("PyCode_Type");
  if (!get_version || !code_type) return {nullptr, "no Python in the process"};
  const std::string banner = get_version();
  const std::string version = banner.substr(0, banner.find(' '));
  const bool free_threaded = banner.find("free-threading") != std::string::npos;
  const bool released = version.find_first_not_of("0123456789.+") == std::string::npos;
  for (const PythonLayout& layout : kPythonLayouts) {
    // The size rules out builds whose objects carry extra fields.
    if (released && !free_threaded &&
        version.find("3." + std::to_string(layout.minor) + ".") == 0 &&
        field<long>(code_type, kTypeBasicSize) == layout.code.size) {
      return {&layout, "python " + version};
    }
  }
  return {nullptr, "unsupported Python " + version + (free_threaded ? " (free-threaded)" : "")};
}

struct Text {
  std::string_view bytes;
  size_t width;
};

// `header` holds a copy of the string's header, or is the string itself.
inline Text text_of(Address object, Address header, const PythonLayout& layout) {
  const auto state = field<uint8_t>(header, kTextState);
  const size_t width = state >> 2 & 7;
  const bool compact = state >> 5 & 1, ascii = state >> 6 & 1;
  const Address data = !compact ? field(header, layout.text.compact_size)
                       : ascii  ? object + layout.text.ascii_size
                                : object + layout.text.compact_size;
  return {{data, field<size_t>(header, kObjectLength) * width}, width};
}

inline std::string utf8(const Text& text) {
  std::string out;
  for (size_t at = 0; at < text.bytes.size(); at += text.width) {
    uint32_t point = 0;
    memcpy(&point, &text.bytes[at], text.width);
    append_utf8(out, point);
  }
  return out;
}

}  // namespace gpulab
