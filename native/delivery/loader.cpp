// What CUDA and NVTX load in a traced pod, in the tracer's place.
//
// The tracer is too large for one ConfigMap, so it arrives in parts beside this library: NAME.0,
// NAME.1 and so on, with a line "NAME SIZE" in the file `contents`. This joins them in the folder
// ../unpacked, loads the tracer from there and passes the call on. Whatever fails, the program runs
// on. It shares one ConfigMap with the courier, so it uses only the C library and stays small.

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

char here[PATH_MAX / 2];
void* tracer;
pthread_once_t once = PTHREAD_ONCE_INIT;

bool give_up(const char* what, const char* why) {
  dprintf(STDERR_FILENO, "gpulab tracer: cannot load %s: %s; tracing is off\n", what, why);
  return false;
}

// Returns how many bytes it copied, or -1.
long long append(int from, int to) {
  static char buffer[1 << 16];
  for (long long total = 0;;) {
    const ssize_t size = TEMP_FAILURE_RETRY(read(from, buffer, sizeof buffer));
    if (size <= 0) return size ? -1 : total;
    for (ssize_t done = 0, written; done < size; done += written) {
      written = TEMP_FAILURE_RETRY(write(to, buffer + done, size - done));
      if (written < 0) return -1;
    }
    total += size;
  }
}

// Returns why it could not, or null. A library that was cut short would crash the program.
const char* join(const char* name, long long size, int to) {
  for (int number = 0; size > 0; ++number) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s.%d", here, name, number);
    const int part = open(path, O_RDONLY | O_CLOEXEC);
    if (part < 0) return errno == ENOENT ? "one of its ConfigMaps is missing" : strerror(errno);
    const long long copied = append(part, to);
    const int error = errno;
    close(part);
    if (copied < 0) return strerror(error);
    size -= copied;
  }
  return size ? "its parts do not belong together" : nullptr;
}

// Several processes may do this at once, as different users. Each renames a whole file into place.
bool unpack(const char* name, long long size) {
  char path[PATH_MAX], draft[PATH_MAX];
  snprintf(path, sizeof path, "%s/../unpacked/%s", here, name);
  struct stat status;
  if (stat(path, &status) == 0 && status.st_size == size) return true;

  snprintf(draft, sizeof draft, "%s/../unpacked/.draft-XXXXXX", here);
  const int file = mkostemp(draft, O_CLOEXEC);
  if (file < 0) return give_up(path, strerror(errno));
  const char* why = join(name, size, file);
  if (!why && (fchmod(file, 0555) || fsync(file) || rename(draft, path))) why = strerror(errno);
  close(file);
  if (!why) return true;
  unlink(draft);
  return give_up(name, why);
}

bool unpack_all() {
  char path[PATH_MAX], name[64];
  snprintf(path, sizeof path, "%s/contents", here);
  FILE* contents = fopen(path, "re");
  if (!contents) return give_up(path, strerror(errno));
  bool is_whole = true;
  for (long long size; is_whole && fscanf(contents, "%63s %lld", name, &size) == 2;)
    is_whole = unpack(name, size);
  fclose(contents);
  return is_whole;
}

void load() {
  Dl_info self;
  if (!dladdr(reinterpret_cast<void*>(&load), &self)) return;
  snprintf(here, sizeof here, "%s", self.dli_fname);
  if (char* slash = strrchr(here, '/')) *slash = 0;
  if (!unpack_all()) return;
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/../unpacked/libgpulab.so", here);
  tracer = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!tracer) give_up("libgpulab.so", dlerror());
}

template <typename Function>
Function* in_tracer(const char* name) {
  pthread_once(&once, load);
  return tracer ? reinterpret_cast<Function*>(dlsym(tracer, name)) : nullptr;
}

}  // namespace

// Like the tracer's own, it reports success whatever happened.
extern "C" int InitializeInjection() {
  const auto initialize = in_tracer<int()>("InitializeInjection");
  return initialize ? initialize() : 1;
}

// When this returns 0, NVTX makes its calls do nothing.
extern "C" int InitializeInjectionNvtx2(void* get_export_table) {
  const auto initialize = in_tracer<int(void*)>("InitializeInjectionNvtx2");
  return initialize ? initialize(get_export_table) : 0;
}
