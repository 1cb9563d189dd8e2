// The bytes of a buffer. They end against pages that fault, and are committed only when touched.
#pragma once

#include <cstddef>

namespace fake_mps {

class Memory {
 public:
  explicit Memory(size_t length);
  Memory(const Memory&) = delete;
  ~Memory();

  char* data() const { return data_; }
  size_t length() const { return length_; }

  // The canaries lie just before the bytes, and in the alignment gap after them.
  bool canaries_intact() const;

 private:
  size_t length_;
  size_t open_bytes_;
  char* open_pages_;
  char* data_;
};

}  // namespace fake_mps
