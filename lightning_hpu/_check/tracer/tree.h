// The file tree as the script sees it: the real one, with the script's changes laid over it.
//
// A "view" is a path in that tree, and a "real" path is one on the disk. Whatever the script creates or changes is an
// entry of a store, so renaming moves no data.
#pragma once

#include <dirent.h>
#include <fnmatch.h>

#include <map>
#include <set>
#include <vector>

#include "store.h"
#include "system.h"

// A name that the script has changed.
struct Node {
  string real;           // if nothing is there, the name was removed
  string base;           // for a folder, the real one that holds the entries which have no node
  bool is_kept = false;  // for the next run
};

// Where a path leads.
struct Place {
  string view, real, base, real_parent;
  struct stat status {};
  bool is_diverted = false;  // the kernel alone would arrive elsewhere
  bool is_nameless = false;  // a pipe or a deleted file, reached through /proc
  bool ends_in_slash = false, ends_in_dot = false;

  bool exists() const { return status.st_mode != 0; }
  bool is_folder() const { return S_ISDIR(status.st_mode); }
  bool is_link() const { return S_ISLNK(status.st_mode); }
};

struct Entry {
  string name;
  ino_t inode;
  unsigned char type;
};

class Tree {
 public:
  using Patterns = std::vector<string>;  // each covers all that lies below a match

  Store on_disk, in_memory;  // the second is for /dev/shm, and is made on first use
  Patterns shared;           // every change here is real
  Patterns caches;           // new entries here are real, and those that were there before are protected
  Patterns kept;             // changes here are private, but the next run sees them

  // Follows a path as the kernel would. Only its last part may be missing. An empty path names `folder` itself.
  Place find(pid_t thread, int folder, const string& path, bool follows) const {
    bool is_diverted = false, ends_in_slash = false, ends_in_dot = false;
    string rest = path;
    if (path.empty()) {
      rest = link_to(thread, folder);
      follows = true;
    } else if (path[0] != '/') {
      string start = read_link(link_to(thread, folder));
      if (start[0] != '/') throw ENOTDIR;
      is_diverted = view_of(start) != start;
      rest = view_of(start) + "/" + path;
    }
    std::vector<Place> trail(1);  // from the root down
    trail[0].status.st_mode = S_IFDIR;
    int links = 0;
    while (rest.find_first_not_of('/') != string::npos) {
      rest.erase(0, rest.find_first_not_of('/'));
      string name = rest.substr(0, rest.find('/'));
      rest.erase(0, name.size());
      if (!trail.back().is_folder()) throw trail.back().exists() ? ENOTDIR : ENOENT;
      ends_in_slash = !rest.empty();
      ends_in_dot = name == "." || name == "..";
      if (name == ".." && trail.size() > 1) trail.pop_back();
      if (ends_in_dot) continue;
      Place next = child(trail.back(), name);
      bool is_followed = next.is_link() && (follows || !rest.empty());
      string target = is_followed ? target_of(next, thread) : "";
      is_diverted |= next.is_diverted;
      if (!is_followed || next.is_nameless) {
        trail.push_back(std::move(next));
        continue;
      }
      if (++links > 40) throw ELOOP;
      if (target[0] == '/') trail.resize(1);
      rest = target + rest;
    }
    Place place = std::move(trail.back());
    if (ends_in_slash && place.exists() && !place.is_folder()) throw ENOTDIR;
    place.is_diverted = is_diverted;
    place.ends_in_slash = ends_in_slash;
    place.ends_in_dot = ends_in_dot;
    return place;
  }

  string view_of(const string& real) const {
    for (size_t end = real.size(); end != 0 && end != string::npos; end = real.rfind('/', end - 1)) {
      auto found = views_.find(real.substr(0, end));
      if (found != views_.end()) return found->second + real.substr(end);
    }
    return real;
  }

  // Tells whether changes to this place are made for real.
  bool passes(const Place& place) const {
    if (place.is_nameless) return true;
    if (place.real != place.view) return false;
    return matches(shared, place.view) || (matches(caches, place.view) && (!place.exists() || is_added(place.view)));
  }

  bool has_changes_in(const string& view) const {
    auto next = nodes_.lower_bound(view + "/");
    return nodes_.count(view) || (next != nodes_.end() && starts_with(next->first, view + "/"));
  }

  // Gives the time of the script's last change to a real folder. Python's imports go by it.
  const timespec* time_of_change(const Place& folder) const {
    auto found = times_.find(folder.real);
    return found == times_.end() ? nullptr : &found->second;
  }

  std::vector<Entry> list(const Place& folder) const {
    std::vector<Entry> entries;
    string start = folder.view + "/";
    DIR* stream = opendir(c_path(folder.base));
    if (!stream) throw int(errno);
    while (dirent* entry = readdir(stream))
      if (!nodes_.count(start + entry->d_name)) entries.push_back({entry->d_name, entry->d_ino, entry->d_type});
    closedir(stream);
    for (auto node = nodes_.lower_bound(start); node != nodes_.end() && starts_with(node->first, start); ++node) {
      string name = node->first.substr(start.size());
      struct stat status;
      if (name.find('/') == string::npos && lstat(node->second.real.c_str(), &status) == 0)
        entries.push_back({name, status.st_ino, (unsigned char)IFTODT(status.st_mode)});
    }
    return entries;
  }

  // Gives the real path at which to create this place. Processes that race for a name get the same one.
  string to_create(const Place& place) {
    if (place.exists()) throw EEXIST;
    if (passes(place)) {
      added_.insert(place.view);
      return place.real;
    }
    change_parent(place);
    string real = is_ours(place.real) ? place.real : store_for(place.view).new_name();
    put(place.view, {real, real, keeps(place.view)});
    return real;
  }

  // As `to_create`, but a missing folder above a cache is made for real, or the cache could not be.
  string to_create_folder(const Place& place) {
    for (const Patterns* patterns : {&shared, &caches})
      for (const string& pattern : *patterns)
        if (place.real == place.view && starts_with(pattern, place.view + "/")) return place.real;
    return to_create(place);
  }

  // Gives a real path at which this place may be changed, which is that of a copy if it is the user's.
  string to_change(const Place& place, bool needs_content = true) {
    if (!place.exists()) throw ENOENT;
    if (passes(place) || is_ours(place.real)) return place.real;
    return copy_to_store(place, needs_content);
  }

  void remove(const Place& place, bool as_folder) {
    if (!place.exists()) throw ENOENT;
    if (as_folder != place.is_folder()) throw as_folder ? ENOTDIR : EISDIR;
    if (place.ends_in_dot) throw EINVAL;
    if (as_folder && !is_empty(place)) throw ENOTEMPTY;
    if (passes(place)) {
      checked(::remove(place.real.c_str()));
      return;
    }
    change_parent(place);
    discard(place.real);
    take(place.view + "/");
    hide(place.view);
  }

  void rename(Place from, const Place& to, unsigned flags) {
    if (flags & ~RENAME_NOREPLACE) throw EINVAL;
    if (from.ends_in_dot || to.ends_in_dot) throw EBUSY;
    if (!from.exists()) throw ENOENT;
    if (flags && to.exists()) throw EEXIST;
    if (to.ends_in_slash && !from.is_folder()) throw ENOTDIR;
    if (starts_with(to.view, from.view + "/")) throw EINVAL;
    if (starts_with(from.view, to.view + "/")) throw ENOTEMPTY;
    if (from.status.st_ino == to.status.st_ino && from.status.st_dev == to.status.st_dev) return;
    if (passes(to)) {
      if (!passes(from)) throw EXDEV;  // as between file systems, so the caller copies
      checked(::rename(from.real.c_str(), to.real.c_str()));
      added_.insert(to.view);
      return;
    }
    if (passes(from)) {
      if (from.is_folder()) throw EXDEV;
      from.real = from.base = copy_to_store(from, true);
      checked(unlink(from.view.c_str()));
    }
    rename_privately(from, to);
  }

  // Drops the changes of a run, apart from those that are kept and the folders that hold them.
  void end_run() {
    auto before = take("/");
    for (auto& [view, node] : before) {
      if (!node.is_kept) continue;
      for (string path = view; !path.empty(); path = parent_of(path))
        if (before.count(path)) put(path, before.at(path));
    }
    for (auto& [view, node] : before)
      if (!nodes_.count(view)) discard(node.real);
    times_.clear();
    added_.clear();
  }

  Store& store_for(const string& view) {
    bool is_in_memory = starts_with(view + "/", "/dev/shm/") && (in_memory.exists() || in_memory.create_in("/dev/shm"));
    return is_in_memory ? in_memory : on_disk;
  }

  // While the script has a file of this name, all its changes are kept for the next run.
  string keep_marker() const { return on_disk.folder() + "/keep"; }

 private:
  std::map<string, Node> nodes_;      // by view
  std::map<string, string> views_;    // by real path
  std::map<string, timespec> times_;  // by real path
  std::set<string> added_;            // to the caches, in this run

  static bool matches(const Patterns& patterns, const string& view) {
    for (const string& pattern : patterns)
      if (fnmatch(pattern.c_str(), view.c_str(), FNM_LEADING_DIR) == 0) return true;
    return false;
  }

  bool is_added(const string& view) const {
    for (string path = view; !path.empty(); path = parent_of(path))
      if (added_.count(path)) return true;
    return false;
  }

  bool is_empty(const Place& folder) const {
    for (const Entry& entry : list(folder))
      if (entry.name != "." && entry.name != "..") return false;
    return true;
  }

  bool is_ours(const string& real) const { return on_disk.holds(real) || in_memory.holds(real); }

  bool keeps(const string& view) const {
    return view != keep_marker() && (matches(kept, view) || nodes_.count(keep_marker()));
  }

  void discard(const string& real) const {
    on_disk.discard(real);
    in_memory.discard(real);
  }

  Place child(const Place& folder, const string& name) const {
    if (name.size() > NAME_MAX) throw ENAMETOOLONG;
    Place place;
    place.view = folder.view + "/" + name;
    place.real_parent = folder.real;
    place.real = place.base = folder.base + "/" + name;
    if (auto node = nodes_.find(place.view); node != nodes_.end()) {
      place.real = node->second.real;
      place.base = node->second.base;
    }
    place.is_diverted = place.real != place.view;
    if (lstat(place.real.c_str(), &place.status) != 0 && errno != ENOENT) throw int(errno);
    return place;
  }

  // Gives the view that a link names. Those in /proc depend on who asks, name real paths, or name no path at all.
  string target_of(Place& link, pid_t thread) const {
    if (link.view == "/proc/self" || link.view == "/proc/thread-self") return std::to_string(thread);
    string target = read_link(link.real);
    if (!starts_with(link.view, "/proc/")) return target;
    checked(stat(link.real.c_str(), &link.status));
    link.is_nameless = link.status.st_nlink == 0 || (target[0] != '/' && target.find(':') != string::npos);
    if (link.is_nameless && link.is_folder()) throw ENOENT;
    link.is_diverted |= view_of(target) != target;
    return view_of(target);
  }

  string copy_to_store(const Place& place, bool needs_content) {
    string copy = store_for(place.view).new_name();
    copy_entry(place.real, place.status, copy, needs_content);
    put(place.view, {copy, place.base, keeps(place.view)});
    return copy;
  }

  void rename_privately(const Place& from, const Place& to) {
    change_parent(from);
    change_parent(to);
    Node moved{from.real, from.base, keeps(to.view)};
    // One of our files replaces another in place, so that a reader who is on the way to it finds one of the two.
    bool are_our_files = is_ours(from.real) && is_ours(to.real) && !from.is_folder() && !to.is_folder();
    if (are_our_files && ::rename(from.real.c_str(), to.real.c_str()) == 0) {
      moved.real = moved.base = to.real;
    } else if (to.exists()) {
      remove(to, from.is_folder());
    }
    auto inside = take(from.view + "/");
    hide(from.view);
    put(to.view, moved);
    for (auto& [view, node] : inside)
      put(to.view + view.substr(from.view.size()), {node.real, node.base, moved.is_kept});
  }

  void change_parent(const Place& place) {
    checked(access(c_path(place.real_parent), W_OK));
    if (is_ours(place.real_parent)) {
      utimensat(AT_FDCWD, place.real_parent.c_str(), nullptr, 0);
    } else {
      clock_gettime(CLOCK_REALTIME, &times_[place.real_parent]);
    }
  }

  void put(const string& view, const Node& node) {
    erase(view);
    nodes_[view] = node;
    views_[node.real] = views_[node.base] = view;
  }

  void erase(const string& view) {
    auto node = nodes_.extract(view);
    if (!node) return;
    views_.erase(node.mapped().real);
    views_.erase(node.mapped().base);
  }

  // Erases the nodes whose views have this start, and returns them.
  std::map<string, Node> take(const string& start) {
    std::map<string, Node> taken;
    for (auto node = nodes_.lower_bound(start); node != nodes_.end() && starts_with(node->first, start); ++node)
      taken.insert(*node);
    for (auto& [view, node] : taken) erase(view);
    return taken;
  }

  // Only a name that a real file would show through needs a node. Loaders create and remove thousands.
  void hide(const string& view) {
    erase(view);
    if (!find(0, AT_FDCWD, view, false).exists()) return;
    string nothing = store_for(view).new_name();
    put(view, {nothing, nothing, keeps(view)});
  }
};
