// Traces the script's processes, and leads each system call that names a file to the tree in tree.h.
//
//     tracer TEMPORARY_FOLDER [--shared PATTERN | --cache PATTERN | --kept PATTERN]...
//
// It prints the seccomp filter that a traced process must install, and the tree's `keep_marker`. Then each line of its
// input is a process to trace, or 0 for the end of a run, and is answered with that number and an errno. When its input
// ends, it removes its stores. If it dies, the kernel kills the traced processes, so no write gets through.

#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "filter.h"

namespace {

constexpr long kOptions = PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK |
                          PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC | PTRACE_O_EXITKILL;
constexpr int kCallReturned = SIGTRAP | 0x80;

void answer(pid_t request, int error) {
  printf("%d %d\n", request, error);
  fflush(stdout);
}

// Starts to trace a child of the command that started this program, and no other process. Returns an errno.
int attach(pid_t rank) {
  try {
    if (proc_field(rank, "status", "\nPPid:") != getppid()) return EPERM;
    checked(ptrace(PTRACE_SEIZE, rank, 0L, kOptions));
    return 0;
  } catch (int error) {
    return error;
  }
}

// Handles the call at which a thread has stopped. Returns it if its registers must be put back when it returns.
std::optional<Call> begin_call(pid_t thread) {
  Call call{thread};
  bool is_safe = call.given.load(thread);
  if (is_safe) {
    call.made = call.given;
    handle(call);
    if (!call.is_changed()) return {};
    is_safe = call.made.save(thread);
  }
  if (!is_safe) syscall(SYS_tkill, thread, SIGKILL);  // or the call would run as the script made it
  if (!is_safe || call.is_skipped()) return {};
  return call;
}

void end_call(Call& call) {
  Registers now;
  if (!now.load(call.thread)) return;
  call.given.result() = call.answer ? *call.answer : now.result();
  call.given.save(call.thread);
}

// Serves one rank and all that it starts. When the rank ends so does this thread, and the kernel kills the rest.
void trace(pid_t rank) {
  int error = attach(rank);
  answer(rank, error);
  if (error) return;
  std::map<pid_t, Call> under_way;
  while (true) {
    int status;
    pid_t thread = waitpid(-1, &status, __WALL | __WNOTHREAD);
    if (thread < 0 && errno == EINTR) continue;
    if (thread < 0 || (thread == rank && !WIFSTOPPED(status))) return;
    auto pending = under_way.extract(thread);
    if (!WIFSTOPPED(status)) continue;
    int event = status >> 16, signal = WSTOPSIG(status);
    auto resume = PTRACE_CONT;
    long signal_to_deliver = 0;
    if (event == PTRACE_EVENT_SECCOMP) {
      if (auto call = begin_call(thread)) {
        under_way.emplace(thread, *call);
        resume = PTRACE_SYSCALL;
      }
    } else if (signal == kCallReturned) {
      if (pending) end_call(pending.mapped());
    } else if (event == PTRACE_EVENT_STOP && signal != SIGTRAP) {
      resume = PTRACE_LISTEN;  // it stays stopped, as after Ctrl-Z
    } else if (event == 0) {
      signal_to_deliver = signal;
    }
    ptrace(resume, thread, 0L, signal_to_deliver);
  }
}

void print_filter() {
  std::vector<sock_filter> code = seccomp_filter();
  auto* bytes = reinterpret_cast<unsigned char*>(code.data());
  for (size_t at = 0; at < code.size() * sizeof(sock_filter); ++at) printf("%02x", bytes[at]);
  printf("\n");
}

}  // namespace

int main(int count, char** words) {
  signal(SIGPIPE, SIG_IGN);
  if (count < 2 || !tree.on_disk.create_in(words[1])) return 1;
  std::map<string, Tree::Patterns> patterns;
  for (int index = 2; index + 1 < count; index += 2) patterns[words[index]].push_back(words[index + 1]);
  tree.shared = patterns["--shared"];
  tree.caches = patterns["--cache"];
  tree.kept = patterns["--kept"];
  print_filter();
  puts(tree.keep_marker().c_str());
  fflush(stdout);

  std::vector<std::thread> ranks;
  pid_t request;
  while (scanf("%d", &request) == 1) {
    if (request != 0) {
      ranks.emplace_back(trace, request);
      continue;
    }
    for (std::thread& rank : ranks) rank.join();
    ranks.clear();
    tree.end_run();
    answer(0, 0);
  }
  tree_lock.lock();  // ranks that still run get no further
  tree.on_disk.destroy();
  tree.in_memory.destroy();
  _exit(0);
}
