// The system calls that name a file or change one without writing to it, and what is done for each.
#pragma once

#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <deque>
#include <mutex>
#include <shared_mutex>

#include "call.h"
#include "tree.h"

inline Tree tree;
inline std::shared_mutex tree_lock;

constexpr int kNone = -1, kNever = -2;

// The positions of the arguments that make up a path. A link at its end is followed, unless the flags say otherwise or
// their position is kNever.
struct Path {
  int folder, name, flags = kNone;
};

enum Effect { kLooks, kChanges, kByFlags };  // a handler of the last kind takes the lock itself

struct Handler {
  void (*handle)(Call&, Path);
  Effect effect;
  Path path{};
};

inline Place find(Call& call, Path path, bool follows) {
  string name = call.text(call.given[path.name]);
  if (name.empty() && !(path.flags >= 0 && call.given[path.flags] & AT_EMPTY_PATH)) throw ENOENT;
  return tree.find(call.thread, path.folder == kNone ? AT_FDCWD : int(call.given[path.folder]), name, follows);
}

inline Place find(Call& call, Path path) {
  if (path.flags < 0) return find(call, path, path.flags == kNone);
  return find(call, path, !(call.given[path.flags] & AT_SYMLINK_NOFOLLOW));
}

inline Place find_open(Call& call) { return tree.find(call.thread, int(call.given[0]), "", true); }
inline void divert(Call& call, Path path, const string& real) { call.made[path.name] = call.push(real); }

// Looking

inline void look(Call& call, Path path) {
  Place place = find(call, path);
  if (place.is_diverted) divert(call, path, place.real);
}

inline void on_stat(Call& call, Path path) {
  Place place = find(call, path);
  if (const timespec* time = tree.time_of_change(place)) {
    checked(stat(c_path(place.real), &place.status));
    place.status.st_mtim = place.status.st_ctim = *time;
  } else if (!place.is_diverted || place.view.empty()) {
    return;
  }
  if (!place.exists()) throw ENOENT;
  call.write(call.given[path.name + 1], &place.status, sizeof place.status);
  call.skip(0);
}

inline void on_readlink(Call& call, Path path) {
  if (call.text(call.given[path.name]).empty()) return;
  Place place = find(call, path);
  if (!starts_with(place.view, "/proc/") || !place.is_link()) return look(call, path);
  string real = read_link(place.real), view = tree.view_of(real);
  if (view == real) return;
  size_t size = std::min<size_t>(view.size(), call.given[path.name + 2]);
  call.write(call.given[path.name + 1], view.data(), size);
  call.skip(size);
}

inline void on_getcwd(Call& call, Path) {
  string real = read_link(link_to(call.thread, AT_FDCWD)), view = tree.view_of(real);
  if (view == real) return;
  if (view.size() >= call.given[1]) throw ERANGE;
  call.write(call.given[0], view.c_str(), view.size() + 1);
  call.skip(view.size() + 1);
}

// A changed folder is listed from a snapshot. Its descriptor is moved off position 0, where each listing starts anew.
inline void on_getdents(Call& call, Path) {
  thread_local std::map<std::pair<long, int>, std::deque<Entry>> listings;
  int descriptor = call.given[0];
  std::pair key{proc_field(call.thread, "status", "\nTgid:"), descriptor};
  if (proc_field(call.thread, "fdinfo/" + std::to_string(descriptor), "pos:") == 0) {
    listings.erase(key);
    Place place = find_open(call);
    if (place.is_nameless || !(place.is_diverted || tree.has_changes_in(place.view))) return;
    auto entries = tree.list(place);
    listings[key].assign(entries.begin(), entries.end());
  }
  if (!listings.count(key)) return;
  string records;
  auto& left = listings[key];
  for (; !left.empty(); left.pop_front()) {
    const Entry& entry = left.front();
    dirent64 record{entry.inode, 1, 0, entry.type, {}};
    size_t length = entry.name.copy(record.d_name, NAME_MAX);
    record.d_reclen = (offsetof(dirent64, d_name) + length + 8) / 8 * 8;  // with a final zero, and aligned
    if (records.size() + record.d_reclen > unsigned(call.given[2])) break;
    records.append((char*)&record, record.d_reclen);
  }
  if (records.empty() && !left.empty()) throw EINVAL;
  call.write(call.given[1], records.data(), records.size());
  call.become(SYS_lseek, {Word(descriptor), 1, SEEK_SET});
  call.answer = records.size();
}

// The kernel would tell a script's interpreter the real path, and would not find an interpreter that the script made.
inline void on_exec(Call& call, Path path) {
  Place place = find(call, path);
  if (!place.is_diverted) return;
  checked(access(place.real.c_str(), X_OK));
  string start = S_ISREG(place.status.st_mode) ? read_start(place.real, 255) : "";
  char program[256], option[256];
  int words = sscanf(start.substr(0, start.find('\n')).c_str(), "#! %s %[^\n]", program, option);
  if (words < 1) return divert(call, path, place.real);
  std::vector<Word> arguments{call.push(program)};
  if (words == 2) arguments.push_back(call.push(option));
  arguments.push_back(path.folder == kNone ? call.given[path.name] : call.push(place.view));
  for (int index = 1; arguments.back() != 0; ++index) {
    Word argument;
    call.read(call.given[path.name + 1] + index * sizeof argument, &argument, sizeof argument);
    arguments.push_back(argument);
  }
  call.made[path.name + 1] = call.push(arguments.data(), arguments.size() * sizeof(Word));
  divert(call, path, tree.find(call.thread, AT_FDCWD, program, true).real);
}

// Changing

inline void open_with(Call& call, Path path, int flags) {
  bool creates = flags & O_CREAT;
  bool must_be_new = creates && (flags & O_EXCL);
  bool writes = flags & (O_ACCMODE | O_TRUNC);
  if ((flags & O_PATH) || !(writes || creates)) {
    std::shared_lock lock(tree_lock);
    return look(call, {path.folder, path.name, flags & O_NOFOLLOW ? kNever : kNone});
  }
  std::unique_lock lock(tree_lock);
  Place place = find(call, path, !(flags & O_NOFOLLOW) && !must_be_new);
  if (!place.exists()) {
    if (!creates) throw ENOENT;
    if (place.ends_in_slash) throw EISDIR;
    return divert(call, path, tree.to_create(place));
  }
  if (must_be_new) throw EEXIST;
  if (S_ISBLK(place.status.st_mode)) throw EACCES;
  if ((flags & O_TMPFILE) == O_TMPFILE && place.is_folder())
    return divert(call, path, tree.passes(place) ? place.real : tree.store_for(place.view).folder());
  if (!writes || !S_ISREG(place.status.st_mode)) return divert(call, path, place.real);
  checked(access(place.real.c_str(), W_OK));
  divert(call, path, tree.to_change(place, !(flags & O_TRUNC)));
}

inline void on_open(Call& call, Path path) { open_with(call, path, call.given[path.name + 1]); }
inline void on_creat(Call& call, Path path) { open_with(call, path, O_CREAT | O_WRONLY | O_TRUNC); }
inline void change(Call& call, Path path) { divert(call, path, tree.to_change(find(call, path))); }
inline void create(Call& call, Path path) { divert(call, path, tree.to_create(find(call, path))); }
inline void on_mkdir(Call& call, Path path) { divert(call, path, tree.to_create_folder(find(call, path))); }

inline void on_utimes(Call& call, Path path) {
  if (call.given[path.name]) return change(call, path);
  divert(call, path, tree.to_change(find_open(call)));
}

// A descriptor that was opened for reading can change the user's file too. The call becomes its twin for a path.
inline void change_open(Call& call, Path) {
  Word real = call.push(tree.to_change(find_open(call)));
  switch (call.given.number) {
    case SYS_fchmod: return call.become(SYS_fchmodat, {0, real, call.given[1]});
    case SYS_fchown: return call.become(SYS_fchownat, {0, real, call.given[1], call.given[2], 0});
    case SYS_fsetxattr: return call.become(SYS_setxattr, {real});
    default: return call.become(SYS_removexattr, {real});
  }
}

inline void on_unlink(Call& call, Path path) {
  tree.remove(find(call, path), path.folder != kNone && call.given[2] & AT_REMOVEDIR);
  call.skip(0);
}

inline void on_rmdir(Call& call, Path path) {
  tree.remove(find(call, path), true);
  call.skip(0);
}

inline Path path_after(Path first) { return first.folder == kNone ? Path{kNone, 1, kNever} : Path{2, 3, kNever}; }

inline void on_rename(Call& call, Path path) {
  Place from = find(call, path), to = find(call, path_after(path));
  tree.rename(from, to, call.given.number == SYS_renameat2 ? call.given[4] : 0);
  call.skip(0);
}

inline void on_link(Call& call, Path path) {
  Place from = find(call, path, path.flags >= 0 && call.given[path.flags] & AT_SYMLINK_FOLLOW);
  if (!from.exists()) throw ENOENT;
  Place to = find(call, path_after(path));
  if (to.exists()) throw EEXIST;
  if (from.is_folder()) throw EPERM;
  Word source = call.push(tree.to_change(from));
  Word target = call.push(tree.to_create(to));
  call.become(SYS_linkat, {0, source, 0, target, Word(from.is_nameless ? AT_SYMLINK_FOLLOW : 0)});
}

inline void on_socket(Call& call, Path) {
  sockaddr_un address{};
  call.read(call.given[1], &address, std::min<size_t>(unsigned(call.given[2]), sizeof address));
  if (address.sun_family != AF_UNIX || !address.sun_path[0]) return;
  bool binds = call.given.number == SYS_bind;
  string name(address.sun_path, strnlen(address.sun_path, sizeof address.sun_path));
  Place place = tree.find(call.thread, AT_FDCWD, name, !binds);
  if (binds && place.exists()) throw EADDRINUSE;
  if (!binds && !place.is_diverted) return;
  string real = binds ? tree.to_create(place) : place.real;
  if (real.size() >= sizeof address.sun_path) throw ENAMETOOLONG;
  strcpy(address.sun_path, real.c_str());
  call.made[1] = call.push(&address, sizeof address);
  call.made[2] = sizeof address;
}

inline const std::map<long, Handler> handlers = {
    {SYS_openat, {on_open, kByFlags, {0, 1}}},
    {SYS_newfstatat, {on_stat, kLooks, {0, 1, 3}}},
    {SYS_statx, {look, kLooks, {0, 1, 2}}},
    {SYS_faccessat, {look, kLooks, {0, 1}}},
    {439 /* faccessat2 */, {look, kLooks, {0, 1, 3}}},
    {SYS_statfs, {look, kLooks, {kNone, 0}}},
    {SYS_chdir, {look, kLooks, {kNone, 0}}},
    {SYS_getxattr, {look, kLooks, {kNone, 0}}},
    {SYS_lgetxattr, {look, kLooks, {kNone, 0, kNever}}},
    {SYS_listxattr, {look, kLooks, {kNone, 0}}},
    {SYS_llistxattr, {look, kLooks, {kNone, 0, kNever}}},
    {SYS_inotify_add_watch, {look, kLooks, {kNone, 1}}},
    {SYS_readlinkat, {on_readlink, kLooks, {0, 1, kNever}}},
    {SYS_getcwd, {on_getcwd, kLooks}},
    {SYS_getdents64, {on_getdents, kLooks}},
    {SYS_execve, {on_exec, kLooks, {kNone, 0}}},
    {SYS_execveat, {on_exec, kLooks, {0, 1, 4}}},
    {SYS_connect, {on_socket, kLooks}},
    {SYS_bind, {on_socket, kChanges}},
    {SYS_mkdirat, {on_mkdir, kChanges, {0, 1, kNever}}},
    {SYS_mknodat, {create, kChanges, {0, 1, kNever}}},
    {SYS_symlinkat, {create, kChanges, {1, 2, kNever}}},
    {SYS_linkat, {on_link, kChanges, {0, 1, 4}}},
    {SYS_unlinkat, {on_unlink, kChanges, {0, 1, kNever}}},
    {SYS_renameat, {on_rename, kChanges, {0, 1, kNever}}},
    {SYS_renameat2, {on_rename, kChanges, {0, 1, kNever}}},
    {SYS_truncate, {change, kChanges, {kNone, 0}}},
    {SYS_fchmodat, {change, kChanges, {0, 1}}},
    {SYS_fchownat, {change, kChanges, {0, 1, 4}}},
    {SYS_utimensat, {on_utimes, kChanges, {0, 1, 3}}},
    {SYS_setxattr, {change, kChanges, {kNone, 0}}},
    {SYS_lsetxattr, {change, kChanges, {kNone, 0, kNever}}},
    {SYS_removexattr, {change, kChanges, {kNone, 0}}},
    {SYS_lremovexattr, {change, kChanges, {kNone, 0, kNever}}},
    {SYS_fchmod, {change_open, kChanges}},
    {SYS_fchown, {change_open, kChanges}},
    {SYS_fsetxattr, {change_open, kChanges}},
    {SYS_fremovexattr, {change_open, kChanges}},
#if defined(__x86_64__)
    {SYS_open, {on_open, kByFlags, {kNone, 0}}},
    {SYS_creat, {on_creat, kByFlags, {kNone, 0}}},
    {SYS_stat, {on_stat, kLooks, {kNone, 0}}},
    {SYS_lstat, {on_stat, kLooks, {kNone, 0, kNever}}},
    {SYS_access, {look, kLooks, {kNone, 0}}},
    {SYS_readlink, {on_readlink, kLooks, {kNone, 0, kNever}}},
    {SYS_mkdir, {on_mkdir, kChanges, {kNone, 0, kNever}}},
    {SYS_mknod, {create, kChanges, {kNone, 0, kNever}}},
    {SYS_symlink, {create, kChanges, {kNone, 1, kNever}}},
    {SYS_link, {on_link, kChanges, {kNone, 0, kNever}}},
    {SYS_unlink, {on_unlink, kChanges, {kNone, 0, kNever}}},
    {SYS_rmdir, {on_rmdir, kChanges, {kNone, 0, kNever}}},
    {SYS_rename, {on_rename, kChanges, {kNone, 0, kNever}}},
    {SYS_chmod, {change, kChanges, {kNone, 0}}},
    {SYS_chown, {change, kChanges, {kNone, 0}}},
    {SYS_lchown, {change, kChanges, {kNone, 0, kNever}}},
    {SYS_utime, {change, kChanges, {kNone, 0}}},
    {SYS_utimes, {change, kChanges, {kNone, 0}}},
    {SYS_futimesat, {on_utimes, kChanges, {0, 1}}},
#endif
};

inline void handle(Call& call) {
  const Handler& handler = handlers.at(call.given.number);
  std::unique_lock alone(tree_lock, std::defer_lock);
  std::shared_lock together(tree_lock, std::defer_lock);
  if (handler.effect == kChanges) alone.lock();
  if (handler.effect == kLooks) together.lock();
  try {
    handler.handle(call, handler.path);
  } catch (int error) {
    call.skip(-error);
  }
}
