// The list of formats.
#include "kernels.h"

#include <algorithm>

#include "formats/bf16.h"
#include "formats/f16.h"
#include "formats/iq2_s.h"
#include "formats/iq2_xs.h"
#include "formats/iq2_xxs.h"
#include "formats/iq3_s.h"
#include "formats/iq3_xxs.h"
#include "formats/iq4_nl.h"
#include "formats/iq4_xs.h"
#include "formats/mxfp4.h"
#include "formats/q2_0.h"
#include "formats/q2_k.h"
#include "formats/q3_k.h"
#include "formats/q4_0.h"
#include "formats/q4_1.h"
#include "formats/q4_k.h"
#include "formats/q5_0.h"
#include "formats/q5_1.h"
#include "formats/q5_k.h"
#include "formats/q6_k.h"
#include "formats/q8_0.h"
#include "instantiate.h"

namespace metalq {
namespace {

constexpr FormatKernels kFormats[] = {
    quantized_kernels<Q4_0>("q4_0"),      quantized_kernels<Q4_1>("q4_1"),
    quantized_kernels<Q5_0>("q5_0"),      quantized_kernels<Q5_1>("q5_1"),
    quantized_kernels<Q8_0>("q8_0"),      quantized_kernels<Q2_K>("q2_k"),
    quantized_kernels<Q3_K>("q3_k"),      quantized_kernels<Q4_K>("q4_k"),
    quantized_kernels<Q5_K>("q5_k"),      quantized_kernels<Q6_K>("q6_k"),
    codebook_kernels<IQ4_NL>("iq4_nl"),   quantized_kernels<IQ4_XS>("iq4_xs"),
    codebook_kernels<IQ3_XXS>("iq3_xxs"), codebook_kernels<IQ3_S>("iq3_s"),
    codebook_kernels<IQ2_XXS>("iq2_xxs"), codebook_kernels<IQ2_XS>("iq2_xs"),
    codebook_kernels<IQ2_S>("iq2_s"),     quantized_kernels<Q2_0>("q2_0"),
    codebook_kernels<MXFP4>("mxfp4"),     unquantized_kernels<F16>("f16"),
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

const FormatKernels* set_codebooks(const Codebook* codebooks, int64_t count) {
  const Codebook* end = codebooks + count;
  for (const FormatKernels& format : kFormats) {
    if (!format.set_codebook) continue;
    const Codebook* own = std::find_if(
        codebooks, end, [&](const Codebook& codebook) { return codebook.format == format.name; });
    if (own == end || !format.set_codebook(own->values, own->count)) return &format;
  }
  return nullptr;
}

}  // namespace metalq
