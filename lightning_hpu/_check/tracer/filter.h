// The seccomp filter, which stops the calls that have a handler. Reads, writes, mmap and ioctl run freely.
#pragma once

#include <linux/filter.h>
#include <linux/seccomp.h>

#include "handlers.h"

// These could change a file unseen. Programs fall back on other calls when the kernel seems to lack them.
constexpr unsigned kAbsent[] = {
    SYS_open_by_handle_at, SYS_mount, SYS_umount2, SYS_chroot, SYS_pivot_root, SYS_setns, SYS_acct, SYS_swapon,
    425 /* io_uring_setup */, 429 /* move_mount */, 437 /* openat2 */, 442 /* mount_setattr */,
};
constexpr unsigned kFirstUnknown = 452;  // fchmodat2, from Linux 6.6

inline std::vector<sock_filter> seccomp_filter() {
  std::vector<sock_filter> code;
  auto load = [&](unsigned offset) { code.push_back(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset)); };
  auto load_argument = [&](unsigned index) { load(offsetof(seccomp_data, args) + 8 * index); };
  auto give = [&](unsigned verdict) { code.push_back(BPF_STMT(BPF_RET | BPF_K, verdict)); };
  auto next_lines_if = [&](unsigned char lines, unsigned short test, unsigned value) {
    code.push_back(BPF_JUMP(BPF_JMP | test | BPF_K, value, 0, lines));
  };
  auto give_if = [&](unsigned short test, unsigned value, unsigned verdict) {  // two lines
    next_lines_if(1, test, value);
    give(verdict);
  };

  load(offsetof(seccomp_data, arch));
  code.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, Registers::kArchitecture, 1, 0));
  give(SECCOMP_RET_ERRNO | ENOSYS);
  load(offsetof(seccomp_data, nr));

  next_lines_if(6, BPF_JEQ, SYS_ioctl);  // two requests change a file that is open only for reading
  load_argument(1);
  give_if(BPF_JEQ, FS_IOC_SETFLAGS, SECCOMP_RET_ERRNO | ENOTTY);
  give_if(BPF_JEQ, FS_IOC_FSSETXATTR, SECCOMP_RET_ERRNO | ENOTTY);
  give(SECCOMP_RET_ALLOW);

  for (int number : {SYS_newfstatat, SYS_statx}) {  // `fstat` comes this way, and needs no stop
    next_lines_if(4, BPF_JEQ, number);
    load_argument(handlers.at(number).path.flags);
    give_if(BPF_JSET, AT_EMPTY_PATH, SECCOMP_RET_ALLOW);
    give(SECCOMP_RET_TRACE);
  }

  for (auto& [number, handler] : handlers) give_if(BPF_JEQ, number, SECCOMP_RET_TRACE);
  for (unsigned number : kAbsent) give_if(BPF_JEQ, number, SECCOMP_RET_ERRNO | ENOSYS);
  give_if(BPF_JGE, kFirstUnknown, SECCOMP_RET_ERRNO | ENOSYS);
  give(SECCOMP_RET_ALLOW);
  return code;
}
