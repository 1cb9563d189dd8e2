// Turns the decoder of each format in _formats/table.py into its kernels.
#include <algorithm>
#include <array>

#include "decode_rows.h"
#include "float_tile.h"
#include "generated/decoders.h"
#include "integer_product.h"
#include "kernels.h"

namespace metalq {
namespace {

template <class FormatProduct>
constexpr Product kProduct = {FormatProduct::kForm, FormatProduct::multiply};

template <class Decoder>
bool set_codebook(const int8_t* values, int64_t count) {
  const auto is_code = [](int value) {
    return Decoder::kMinCode <= value && value <= Decoder::kMaxCode;
  };
  return std::all_of(values, values + count, is_code) && Decoder::codebook.set(values, count);
}

template <class Decoder>
constexpr FormatKernels kernels_of() {
  FormatKernels kernels = {
      Decoder::kName, Decoder::kBlockValues, Decoder::kBlockBytes, Decoder::kTailBytes, {}, {}};
  if constexpr (Decoder::kBlockValues == 1) {
    kernels.product = &kProduct<FloatProduct<Decoder>>;
    kernels.dequantize = dequantize<convert_values<Decoder::kType>>;
  } else if constexpr (Decoder::kTailBytes > 0) {
    kernels.product = &kProduct<RowScaledProduct<typename Decoder::Unscaled>>;
    kernels.dequantize = dequantize<decode_blocks<typename Decoder::Unscaled, true>>;
  } else {
    kernels.product = &kProduct<IntegerProduct<Decoder>>;
    kernels.dequantize = dequantize<decode_blocks<Decoder>>;
  }
  if constexpr (Decoder::kOwnsCodebook) kernels.set_codebook = set_codebook<Decoder>;
  return kernels;
}

template <class... Decoders>
constexpr auto kernels_of_each() {
  return std::array{kernels_of<Decoders>()...};
}

constexpr auto kFormats = kernels_of_each<METALQ_DECODERS>();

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
