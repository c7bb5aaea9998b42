// Paths and plain system calls. A failure is thrown as an errno, which becomes the result of the script's call.
#pragma once

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <string>

using std::string;

inline long checked(long result) {
  if (result < 0) throw int(errno);
  return result;
}

inline bool starts_with(const string& text, const string& start) { return text.compare(0, start.size(), start) == 0; }
inline string parent_of(const string& path) { return path.substr(0, path.rfind('/')); }
inline const char* c_path(const string& path) { return path.empty() ? "/" : path.c_str(); }  // the root is ""
inline string in_proc(pid_t thread, const string& name) { return "/proc/" + std::to_string(thread) + "/" + name; }

inline string link_to(pid_t thread, int descriptor) {
  return in_proc(thread, descriptor == AT_FDCWD ? "cwd" : "fd/" + std::to_string(descriptor));
}

inline string read_link(const string& path) {
  char text[PATH_MAX];
  return string(text, checked(readlink(path.c_str(), text, sizeof text)));
}

struct Descriptor {
  const int number;
  explicit Descriptor(int opened) : number(checked(opened)) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { close(number); }
  operator int() const { return number; }
};

inline string read_start(const string& path, size_t size) {
  string text(size, 0);
  text.resize(checked(read(Descriptor(open(path.c_str(), O_RDONLY)), text.data(), size)));
  return text;
}

// Reads the number after a label in one of a thread's files in /proc.
inline long proc_field(pid_t thread, const string& file, const string& label) {
  string text = read_start(in_proc(thread, file), 1024);
  size_t found = text.find(label);
  if (found == string::npos) throw EIO;
  return atol(text.c_str() + found + label.size());
}

// Shares the blocks where the file system can. Holes stay holes.
inline void copy_content(int original, int copy, const struct stat& status) {
  if (ioctl(copy, FICLONE, original) == 0) return;
  struct statvfs disk;
  checked(fstatvfs(copy, &disk));
  // A copy that cannot fit would first fill the disk, which a real run may be using.
  if (disk.f_blocks != 0 && size_t(status.st_blocks) * 512 > disk.f_bavail * disk.f_frsize) throw ENOSPC;
  checked(ftruncate(copy, status.st_size));
  off_t at = 0;
  while ((at = lseek(original, at, SEEK_DATA)) >= 0) {
    off_t end = checked(lseek(original, at, SEEK_HOLE));
    checked(lseek(copy, at, SEEK_SET));
    while (at < end)
      if (checked(sendfile(copy, original, &at, end - at)) == 0) return;
  }
  if (errno != ENXIO) throw int(errno);
}

// Copies a file, a link, or a folder without its entries, with the mode and the times.
inline void copy_entry(const string& original, const struct stat& status, const string& copy, bool needs_content) {
  if (S_ISDIR(status.st_mode)) {
    checked(mkdir(copy.c_str(), 0700));
  } else if (S_ISLNK(status.st_mode)) {
    checked(symlink(read_link(original).c_str(), copy.c_str()));
  } else if (S_ISREG(status.st_mode)) {
    Descriptor file(open(copy.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0600));
    if (needs_content) copy_content(Descriptor(open(original.c_str(), O_RDONLY)), file, status);
  } else {
    throw EPERM;
  }
  if (!S_ISLNK(status.st_mode)) chmod(copy.c_str(), status.st_mode & 07777);
  const timespec times[] = {status.st_atim, status.st_mtim};
  utimensat(AT_FDCWD, copy.c_str(), times, AT_SYMLINK_NOFOLLOW);
}
