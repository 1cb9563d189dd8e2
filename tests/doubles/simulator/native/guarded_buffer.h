// A tensor view at its true strides, in memory where every byte outside the view faults.
#pragma once

#include <cstdint>
#include <vector>

namespace metal_sim {

class GuardedBuffer {
 public:
  // The view is `run_bytes` bytes at each of the ascending `run_offsets`. Its address is
  // `misalignment` more than a multiple of 16.
  GuardedBuffer(std::vector<uint64_t> run_offsets, uint64_t run_bytes, uint64_t misalignment);
  GuardedBuffer(const GuardedBuffer&) = delete;
  ~GuardedBuffer();

  char* data() const { return data_; }
  uint64_t extent() const { return extent_; }
  uint64_t run_bytes() const { return run_bytes_; }
  const std::vector<uint64_t>& run_offsets() const { return run_offsets_; }

  void forbid_writes();

  // Whether the address is in the view, in one of its gaps or in the guards around it.
  bool surrounds(uintptr_t address) const {
    return address - reinterpret_cast<uintptr_t>(block_) < block_bytes_;
  }

  // ASan cannot poison the bytes just before a run that starts off a multiple of 8. If there are
  // any, `holds` must be asked about every access.
  bool has_blind_spots() const { return has_blind_spots_; }
  bool holds(uintptr_t address, uint64_t bytes) const;

 private:
  struct Span {
    uint64_t begin, end;
  };

  std::vector<uint64_t> run_offsets_;
  uint64_t run_bytes_;
  uint64_t extent_;
  uint64_t block_bytes_;
  char* block_;
  char* data_;
  std::vector<Span> spans_;  // Addresses of the runs, joined where they touch.
  std::vector<Span> pages_;  // The accessible pages that hold them.
  bool has_blind_spots_ = false;
};

}  // namespace metal_sim
