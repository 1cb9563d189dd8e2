// Turns a decoder into its format's kernels.
#pragma once

#include "dequantize.h"
#include "float_tile.h"
#include "integer_product.h"
#include "kernels.h"

namespace metalq {

template <class FormatProduct>
constexpr Product kProduct = {FormatProduct::kForm, FormatProduct::multiply};

template <class Decoder>
constexpr FormatKernels quantized_kernels(std::string_view name) {
  return {name, Decoder::kBlockValues, Decoder::kBlockBytes, &kProduct<IntegerProduct<Decoder>>,
          dequantize<decode_blocks<Decoder>>};
}

template <class Decoder>
constexpr FormatKernels codebook_kernels(std::string_view name) {
  FormatKernels kernels = quantized_kernels<Decoder>(name);
  kernels.set_codebook = [](const int8_t* values, int64_t count) {
    const auto is_code = [](int value) {
      return Decoder::kMinCode <= value && value <= Decoder::kMaxCode;
    };
    return std::all_of(values, values + count, is_code) && Decoder::codebook.set(values, count);
  };
  return kernels;
}

template <class Decoder>
constexpr FormatKernels unquantized_kernels(std::string_view name) {
  return {name, 1, size_of(Decoder::kType), &kProduct<FloatProduct<Decoder>>,
          dequantize<convert_values<Decoder::kType>>};
}

}  // namespace metalq
