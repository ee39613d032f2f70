// What `invoke capture` runs in a traced container, whose image may have no shell, tar or Python.
// It shares one ConfigMap with the loader, so it uses only the C library and stays small.
//
//   courier list              the files in $GPULAB_TRACE_DIR
//   courier send NAME         one of them
//   courier request SECONDS   ask the tracers here to record that long; prints the host's name

#include <dirent.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>

namespace {

int fail(const char* path) {
  perror(path);
  return 1;
}

int list(const char* folder) {
  DIR* listing = opendir(folder);
  if (!listing) return errno == ENOENT ? 0 : fail(folder);
  while (const dirent* entry = readdir(listing)) puts(entry->d_name);
  return 0;
}

int send(const char* folder, const char* name) {
  if (chdir(folder)) return fail(folder);
  FILE* file = fopen(name, "rb");
  if (!file) return fail(name);
  static char buffer[1 << 16];
  while (const size_t size = fread(buffer, 1, sizeof buffer, file)) {
    if (fwrite(buffer, 1, size, stdout) != size) return fail("standard output");
  }
  return ferror(file) || fflush(stdout) ? fail(name) : 0;
}

int request(const char* folder, int seconds) {
  if (chdir(folder)) return fail(folder);
  char host[65] = "", name[96], draft[96];
  gethostname(host, sizeof host - 1);
  snprintf(name, sizeof name, "request-%s", host);
  snprintf(draft, sizeof draft, "request-%s.draft", host);
  timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  FILE* file = fopen(draft, "w");
  if (!file) return fail(draft);
  fprintf(file, "%lld\n", (now.tv_sec + seconds) * 1000LL + now.tv_nsec / 1'000'000);
  if (fclose(file) || rename(draft, name)) return fail(name);
  puts(host);
  return 0;
}

}  // namespace

int main(int count, char** words) {
  const char* folder = getenv("GPULAB_TRACE_DIR");
  const char* verb = folder && count > 1 ? words[1] : "";
  if (!strcmp(verb, "list") && count == 2) return list(folder);
  if (!strcmp(verb, "send") && count == 3) return send(folder, words[2]);
  if (!strcmp(verb, "request") && count == 3) return request(folder, atoi(words[2]));
  fputs("usage: GPULAB_TRACE_DIR=FOLDER courier list | send NAME | request SECONDS\n", stderr);
  return 2;
}
