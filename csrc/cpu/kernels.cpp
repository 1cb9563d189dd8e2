// The list of formats.
#include "kernels.h"

#include <algorithm>

#include "formats/bf16.h"
#include "formats/f16.h"
#include "formats/q4_0.h"
#include "formats/q8_0.h"
#include "instantiate.h"

namespace metalq {
namespace {

constexpr FormatKernels kFormats[] = {
    quantized_kernels<Q4_0>("q4_0"),
    quantized_kernels<Q8_0>("q8_0"),
    unquantized_kernels<F16>("f16"),
    unquantized_kernels<BF16>("bf16"),
};

bool same_letter(char given, char lower_case) {
  return (given >= 'A' && given <= 'Z' ? given - 'A' + 'a' : given) == lower_case;
}

}  // namespace

const FormatKernels* find_format(std::string_view name) {
  for (const FormatKernels& format : kFormats) {
    if (std::equal(name.begin(), name.end(), format.name.begin(), format.name.end(), same_letter)) {
      return &format;
    }
  }
  return nullptr;
}

}  // namespace metalq
