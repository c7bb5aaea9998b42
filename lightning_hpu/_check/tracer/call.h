// A system call at which a thread of the script has stopped: its arguments, its memory, and what becomes of it.
#pragma once

#include <elf.h>
#include <linux/audit.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

#include <cstring>
#include <optional>

#include "system.h"

using Word = unsigned long long;

struct Registers {
  user_regs_struct all;
  int number;  // of the call

#if defined(__x86_64__)
  static constexpr unsigned kArchitecture = AUDIT_ARCH_X86_64;
  Word& result() { return all.rax; }
  Word stack() const { return all.rsp; }
  Word& operator[](int index) {
    Word* arguments[] = {&all.rdi, &all.rsi, &all.rdx, &all.r10, &all.r8, &all.r9};
    return *arguments[index];
  }
#elif defined(__aarch64__)
  static constexpr unsigned kArchitecture = AUDIT_ARCH_AARCH64;
  Word& result() { return all.regs[0]; }
  Word stack() const { return all.sp; }
  Word& operator[](int index) { return all.regs[index]; }
#endif

  bool load(pid_t thread) {
    iovec general{&all, sizeof all};
    if (ptrace(PTRACE_GETREGSET, thread, long(NT_PRSTATUS), &general) != 0) return false;
#if defined(__x86_64__)
    number = all.orig_rax;
#else
    number = all.regs[8];
#endif
    return true;
  }

  bool save(pid_t thread) {
#if defined(__x86_64__)
    all.orig_rax = number;
#else
    iovec call{&number, sizeof number};
    if (ptrace(PTRACE_SETREGSET, thread, long(NT_ARM_SYSTEM_CALL), &call) != 0) return false;
#endif
    iovec general{&all, sizeof all};
    return ptrace(PTRACE_SETREGSET, thread, long(NT_PRSTATUS), &general) == 0;
  }
};

struct Call {
  pid_t thread;
  Registers given, made;       // as the script made the call, and as the kernel gets it
  std::optional<long> answer;  // in place of the kernel's
  size_t pushed = 128;         // bytes below the stack pointer; the running function may use the first 128

  bool is_skipped() const { return made.number == -1; }
  bool is_changed() const { return made.number != given.number || memcmp(&given.all, &made.all, sizeof made.all) != 0; }

  // Makes it another call. Further arguments stay as they are.
  void become(int number, std::initializer_list<Word> arguments) {
    made.number = number;
    int index = 0;
    for (Word argument : arguments) made[index++] = argument;
  }

  void skip(long result) {
    made.number = -1;
    made.result() = result;
  }

  void read(Word address, void* data, size_t size) const {
    iovec here{data, size}, there{(void*)address, size};
    if (process_vm_readv(thread, &here, 1, &there, 1, 0) != ssize_t(size)) throw EFAULT;
  }

  string text(Word address) const {
    string whole;
    while (whole.size() < PATH_MAX) {
      char part[256];
      size_t size = sizeof part - (address + whole.size()) % sizeof part;  // the next page may be unmapped
      read(address + whole.size(), part, size);
      whole.append(part, strnlen(part, size));
      if (memchr(part, 0, size)) return whole;
    }
    throw ENAMETOOLONG;
  }

  void write(Word address, const void* data, size_t size) const {
    iovec here{(void*)data, size}, there{(void*)address, size};
    if (process_vm_writev(thread, &here, 1, &there, 1, 0) == ssize_t(size)) return;
    Descriptor memory(open(in_proc(thread, "mem").c_str(), O_WRONLY));  // this way can grow a stack
    if (pwrite(memory, data, size, address) != ssize_t(size)) throw EFAULT;
  }

  // Puts data below the thread's stack, where it lasts for the call, and returns its address.
  Word push(const void* data, size_t size) {
    pushed += (size + 15) / 16 * 16;
    write(given.stack() - pushed, data, size);
    return given.stack() - pushed;
  }

  Word push(const string& path) { return push(c_path(path), strlen(c_path(path)) + 1); }
};
