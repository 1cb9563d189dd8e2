// An uninitialised array. One token's usually fits inside it, and so never touches the heap.
#pragma once

#include <cstdint>
#include <memory>

namespace metalq {

template <class T, size_t kInlineBytes = 8192>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : heap_(count > kInlineCount ? new T[count] : nullptr),
        data_(heap_ ? heap_.get() : inline_) {}
  Scratch(const Scratch&) = delete;

  T* data() { return data_; }
  const T* data() const { return data_; }
  T& operator[](int64_t index) { return data_[index]; }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr int64_t kInlineCount = 1;  // spare room would hide an overrun
#else
  static constexpr int64_t kInlineCount = kInlineBytes / sizeof(T);
#endif

  std::unique_ptr<T[]> heap_;
  T* data_;
  T inline_[kInlineCount];
};

}  // namespace metalq
