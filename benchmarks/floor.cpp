// The least that any CUPTI tracer costs: kernel and copy records, counted and thrown away.

#include <cupti.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr size_t kBufferBytes = 4 << 20;
std::atomic<long> records{0};

void CUPTIAPI lend(uint8_t** buffer, size_t* size, size_t* most_records) {
  *buffer = static_cast<uint8_t*>(malloc(kBufferBytes));
  *size = kBufferBytes;
  *most_records = 0;
}

void CUPTIAPI discard(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t filled) {
  CUpti_Activity* record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, filled, &record) == CUPTI_SUCCESS) ++records;
  free(buffer);
}

}  // namespace

extern "C" int InitializeInjection() {
  if (cuptiActivityRegisterCallbacks(lend, discard) ||
      cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) ||
      cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY)) {
    fputs("CUPTI did not start, so this would be no floor\n", stderr);
    abort();
  }
  atexit([] { fprintf(stderr, "%ld records\n", records.load()); });
  return 1;
}
