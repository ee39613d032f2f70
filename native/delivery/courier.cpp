// What `invoke capture` runs in a traced container, whose image may have no shell, tar or Python.
// It shares one ConfigMap with the loader, so it uses only the C library and stays small.
//
//   courier list              the files in $GPULAB_TRACE_DIR
//   courier send NAME         one of them
//   courier host              the name of this host, as it stands in those files' names
//   courier request SECONDS   ask the tracers here to record that long
//   courier requested         for how many more seconds they have been asked to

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

const char* host_name() {
  static char name[65];
  gethostname(name, sizeof name - 1);
  return name;
}

long long now_ms() {
  timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return now.tv_sec * 1000LL + now.tv_nsec / 1'000'000;
}

int request(const char* folder, int seconds) {
  if (chdir(folder)) return fail(folder);
  char name[96], draft[96];
  snprintf(name, sizeof name, "request-%s", host_name());
  snprintf(draft, sizeof draft, "request-%s.draft", host_name());
  FILE* file = fopen(draft, "w");
  if (!file) return fail(draft);
  fprintf(file, "%lld\n", now_ms() + seconds * 1000LL);
  return fclose(file) || rename(draft, name) ? fail(name) : 0;
}

int requested(const char* folder) {
  if (chdir(folder)) return fail(folder);
  char name[96], until_ms[24] = "";
  snprintf(name, sizeof name, "request-%s", host_name());
  FILE* file = fopen(name, "r");
  const long long left_ms =
      file && fgets(until_ms, sizeof until_ms, file) ? atoll(until_ms) - now_ms() : 0;
  printf("%lld\n", left_ms > 0 ? (left_ms + 999) / 1000 : 0);
  return 0;
}

}  // namespace

int main(int count, char** words) {
  const char* folder = getenv("GPULAB_TRACE_DIR");
  const char* verb = folder && count > 1 ? words[1] : "";
  if (!strcmp(verb, "list") && count == 2) return list(folder);
  if (!strcmp(verb, "send") && count == 3) return send(folder, words[2]);
  if (!strcmp(verb, "request") && count == 3) return request(folder, atoi(words[2]));
  if (!strcmp(verb, "requested") && count == 2) return requested(folder);
  if (!strcmp(verb, "host") && count == 2) return puts(host_name()) < 0;
  fputs(
      "usage: GPULAB_TRACE_DIR=FOLDER courier list | send NAME | host | request SECONDS | "
      "requested\n",
      stderr);
  return 2;
}
