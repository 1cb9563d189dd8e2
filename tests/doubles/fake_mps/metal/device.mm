#include "device.h"

#include <cstdio>
#include <cstdlib>

namespace fake_mps {

Counters fake_mps_counters;
std::atomic<bool> fake_mps_kernels_off;

void count_wait() {
  ++fake_mps_counters.waits;
  if (StandingIn::depth == 0) ++fake_mps_counters.host_waits;
}

void breach(const std::string& rule) {
  std::fprintf(stderr, "fake MPS: %s\n", rule.c_str());
  std::abort();
}

}  // namespace fake_mps
