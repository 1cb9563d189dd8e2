#include "device.h"

#include <cstdio>
#include <cstdlib>

namespace fake_mps {

Counters fake_mps_counters;
std::atomic<bool> fake_mps_kernels_off;

void breach(const std::string& rule) {
  std::fprintf(stderr, "fake MPS: %s\n", rule.c_str());
  std::abort();
}

}  // namespace fake_mps
