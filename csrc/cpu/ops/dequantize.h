// Decoded rows, in order or by id. The kernel is the format's own (decode_rows.h).
#pragma once

#ifdef METALQ_WITH_TORCH

#include "../tensors.h"

namespace metalq {

// packed, format, dtype
inline at::Tensor dequantize_op(Arguments arguments) {
  const at::Tensor& packed = arguments[0].toTensor();
  const FormatKernels* format = format_of(packed, arguments[1]);
  const at::ScalarType dtype = arguments[2].toScalarType();
  const auto type = float_type(dtype);
  if (!format || !type) return {};

  const PackedRows rows(packed, *format);
  const PackedMatrix weight = rows.matrix();
  at::Tensor out = empty_rows(leading_sizes(packed), weight.width, dtype);
  format->dequantize({weight, nullptr, weight.rows, *type, out.mutable_data_ptr()},
                     torch_threads());
  return out;
}

// ids, packed, format, dtype
inline at::Tensor embedding_op(Arguments arguments) {
  const at::Tensor& ids = arguments[0].toTensor();
  const at::Tensor& packed = arguments[1].toTensor();
  const FormatKernels* format = format_of(packed, arguments[2]);
  const at::ScalarType dtype = arguments[3].toScalarType();
  const auto type = float_type(dtype);
  if (!format || packed.dim() != 2 || !type || !are_ids(ids)) return {};

  const PackedRows rows(packed, *format);
  const PackedMatrix table = rows.matrix();
  const at::Tensor long_ids = dense_as(ids, at::kLong);
  const c10::ArrayRef<int64_t> row_ids(static_cast<const int64_t*>(long_ids.const_data_ptr()),
                                       ids.numel());
  for (const int64_t id : row_ids) {
    TORCH_CHECK_INDEX(id >= 0 && id < table.rows, "embedding id ", id,
                      " is out of range for a table of ", table.rows, " rows");
  }
  at::Tensor out = empty_rows(ids.sizes(), table.width, dtype);
  format->dequantize({table, row_ids.data(), ids.numel(), *type, out.mutable_data_ptr()},
                     torch_threads());
  return out;
}

const Operator<dequantize_op> kDequantize("dequantize");
const Operator<embedding_op> kEmbedding("embedding");

}  // namespace metalq

#endif  // METALQ_WITH_TORCH
