// A temporary folder for what the script writes. Its entries are numbered, and its subfolders stay empty.
//
// It makes its own folder, removes only the names that it gave out, and never descends. So no user's file is in reach.
#pragma once

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

using std::string;

class Store {
 public:
  bool create_in(const string& parent) {
    string name = parent + "/check-XXXXXX";
    if (!mkdtemp(name.data())) return false;
    folder_ = name;
    return true;
  }

  bool exists() const { return !folder_.empty(); }
  const string& folder() const { return folder_; }
  string new_name() { return name_of(++count_); }

  bool holds(const string& path) const {
    size_t start = folder_.size() + 1;
    return exists() && path.size() > start && path.compare(0, start, folder_ + "/") == 0 &&
           path.find_first_not_of("0123456789", start) == string::npos;
  }

  void discard(const string& path) const {
    if (holds(path)) remove(path.c_str());
  }

  void destroy() const {
    for (unsigned long number = 1; number <= count_; ++number) discard(name_of(number));
    if (exists()) rmdir(folder_.c_str());
  }

 private:
  string folder_;
  unsigned long count_ = 0;

  string name_of(unsigned long number) const { return folder_ + "/" + std::to_string(number); }
};
