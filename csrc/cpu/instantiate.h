// Turns a decoder into its format's kernels.
#pragma once

#include "dequantize.h"
#include "float_tile.h"
#include "integer_tile.h"
#include "kernels.h"
#include "linear.h"

namespace metalq {

template <class Decoder>
constexpr FormatKernels quantized_kernels(std::string_view name) {
  return {name, Decoder::kBlockValues, Decoder::kBlockBytes, linear<IntegerTile<Decoder>>,
          dequantize<decode_blocks<Decoder>>};
}

template <class Decoder>
constexpr FormatKernels unquantized_kernels(std::string_view name) {
  return {name, 1, size_of(Decoder::kType), linear<FloatTile<Decoder>>,
          dequantize<convert_values<Decoder::kType>>};
}

}  // namespace metalq
