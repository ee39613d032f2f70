// USDT probes: one no-op instruction each, which a tool such as bpftrace replaces while it listens.
// They are spelt out here because few GPU hosts have <sys/sdt.h>.
#pragma once

#include <cstdint>

#define GPULAB_PROBE(name, arguments, ...)                                        \
  __asm__ __volatile__(                                                           \
      "1: nop\n"                                                                  \
      ".pushsection .note.stapsdt, \"?\", \"note\"\n"                             \
      ".balign 4\n"                                                               \
      ".4byte 8, 3f - 2f, 3\n"                                                    \
      ".asciz \"stapsdt\"\n"                                                      \
      "2: .8byte 1b, _.stapsdt.base, 0\n"                                         \
      ".asciz \"gpulab\", \"" name "\", \"" arguments                             \
      "\"\n"                                                                      \
      "3: .balign 4\n"                                                            \
      ".popsection\n"                                                             \
      ".ifndef _.stapsdt.base\n"                                                  \
      ".pushsection .stapsdt.base, \"aG\", \"progbits\", .stapsdt.base, comdat\n" \
      ".weak _.stapsdt.base\n"                                                    \
      ".hidden _.stapsdt.base\n"                                                  \
      "_.stapsdt.base: .byte 0\n"                                                 \
      ".popsection\n"                                                             \
      ".endif\n" ::__VA_ARGS__)

namespace gpulab {

inline void probe_launch(uint64_t correlation, const char* api) {
  GPULAB_PROBE("launch", "8@%0 8@%1", "r"(correlation), "r"(api));
}

inline void probe_kernel(uint64_t correlation, const char* name, uint64_t start, uint64_t duration,
                         uint64_t device, uint64_t stream) {
  GPULAB_PROBE("kernel", "8@%0 8@%1 8@%2 8@%3 8@%4 8@%5", "r"(correlation), "r"(name), "r"(start),
               "r"(duration), "r"(device), "r"(stream));
}

}  // namespace gpulab
