#include "guest.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>

namespace gpulab {

std::string host_name() {
  char name[65] = "";
  gethostname(name, sizeof name - 1);
  std::string text = name;
  std::replace(text.begin(), text.end(), '/', '_');
  return text;
}

void diagnose(std::string_view message) {
  static std::atomic<bool> said{false};
  if (said.exchange(true)) return;

  char line[1024];
  const int shown = static_cast<int>(std::min<size_t>(message.size(), sizeof line - 32));
  const int length = snprintf(line, sizeof line, "gpulab tracer: %.*s\n", shown, message.data());
  std::replace(line, line + length - 1, '\n', ' ');

  SignalsBlocked blocked;
  if (write(STDERR_FILENO, line, length) >= 0 || (errno != EPIPE && errno != EFBIG)) return;
  // The failed write raised a signal that would kill the program once it is unblocked.
  sigset_t raised;
  sigemptyset(&raised);
  sigaddset(&raised, errno == EPIPE ? SIGPIPE : SIGXFSZ);
  const timespec no_wait{};
  sigtimedwait(&raised, nullptr, &no_wait);
}

bool is_last_thread() {
  char status[2048] = "";
  const int file = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const bool was_read = read(file, status, sizeof status - 1) > 0;
  close(file);
  return was_read && strstr(status, "\nState:\tZ") && strstr(status, "\nThreads:\t2\n");
}

SignalsBlocked::SignalsBlocked() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &previous_);
}

SignalsBlocked::~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

}  // namespace gpulab
