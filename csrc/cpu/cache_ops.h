// The packed cache's ops. Each returns an undefined tensor to refuse its arguments.
#pragma once

#include "row_ops.h"
#include "tensors.h"

namespace metalq {

constexpr size_t kCacheFields = 8;

inline bool is_head_size(int64_t size) {
  return size > 0 && size <= kLargestHeadSize && size % kHeadSizeStep == 0;
}

inline bool is_array(const at::Tensor& tensor, at::ScalarType dtype, at::IntArrayRef shape) {
  return is_dense_cpu(tensor) && tensor.scalar_type() == dtype && tensor.sizes() == shape;
}

// The first arguments, if they are a cache for `vectors`.
inline std::optional<PackedCache> cache_of(Arguments arguments, const at::Tensor& vectors) {
  const at::Tensor& scales = arguments[2].toTensor();
  if (!is_float_rows(vectors) || vectors.dim() != 4) return {};
  if (!is_dense_cpu(scales) || scales.dim() != 4) return {};
  const int64_t batch = scales.size(0), heads = scales.size(1), capacity = scales.size(2);
  const int64_t size = vectors.size(3);
  if (heads == 0 || capacity == 0 || !is_head_size(size) || vectors.size(0) != batch) return {};

  const auto field = [&](int i) -> const at::Tensor& { return arguments[i].toTensor(); };
  const auto is = [&](int i, at::ScalarType dtype, at::IntArrayRef shape) {
    return is_array(field(i), dtype, shape) && field(i).is_contiguous();
  };
  const auto are_codes = [&](int i) {
    return is(i, at::kByte, {batch, heads, capacity, size}) ||
           is(i, at::kByte, {batch, heads, capacity, size / 2});
  };
  const bool per_coordinate = is(5, at::kFloat, {kCacheLevels, size});
  const bool fits =
      are_codes(0) && are_codes(1) && is(2, at::kFloat, {batch, heads, capacity, 2}) &&
      is(3, at::kLong, {1}) && is(4, at::kFloat, {2, size, size}) &&
      (per_coordinate || is(5, at::kFloat, {kCacheLevels})) &&
      is(6, at::kFloat, {batch, heads, size}) && is(7, at::kFloat, {batch, heads, size});
  if (!fits) return {};

  const auto codes = [&](int i) {
    return CacheCodes{static_cast<uint8_t*>(field(i).mutable_data_ptr()), field(i).size(3)};
  };
  const auto floats = [&](int i) { return static_cast<const float*>(field(i).const_data_ptr()); };
  return PackedCache{batch,
                     heads,
                     capacity,
                     size,
                     codes(0),
                     codes(1),
                     static_cast<float*>(scales.mutable_data_ptr()),
                     *static_cast<const int64_t*>(field(3).const_data_ptr()),
                     floats(4),
                     floats(5),
                     per_coordinate,
                     floats(6),
                     floats(7)};
}

// the cache, keys, values, keep
inline at::Tensor kv_append_op(Arguments arguments) {
  const at::Tensor& keys = arguments[kCacheFields].toTensor();
  const at::Tensor& values = arguments[kCacheFields + 1].toTensor();
  const auto cache = cache_of(arguments, keys);
  if (!cache || keys.size(1) != cache->heads || !goes_with(values, keys, keys.sizes())) return {};
  const int64_t tokens = keys.size(2);
  if (tokens > cache->capacity) return {};
  at::Tensor keep = arguments[kCacheFields + 2].toOptional<at::Tensor>().value_or(at::Tensor());
  if (keep.defined()) {
    if (!is_array(keep, at::kBool, {cache->batch, tokens})) return {};
    keep = keep.contiguous();
  }

  const FloatRows key_rows(keys), value_rows(values);
  kv_append({*cache, *float_type(keys.scalar_type()), key_rows.rows(), value_rows.rows(),
             static_cast<const bool*>(data_or_null(keep))},
            torch_threads());
  at::Tensor length = at::detail::empty_cpu({1}, at::kLong);
  *static_cast<uint64_t*>(length.mutable_data_ptr()) = uint64_t(cache->length) + tokens;
  return length;
}

inline bool holds_all_seen(const PackedCache& cache, int64_t tokens, int64_t window) {
  if (cache.length < tokens) return false;
  const int64_t oldest = window ? std::max<int64_t>(0, cache.length - tokens + 1 - window) : 0;
  return cache.length - oldest <= cache.capacity;
}

// the cache, queries, sinks, scale, window, softcap
inline at::Tensor kv_attention_op(Arguments arguments) {
  const Arguments own = arguments.slice(kCacheFields);
  const at::Tensor& queries = own[0].toTensor();
  const auto cache = cache_of(arguments, queries);
  const int64_t window = own[3].toInt();
  const double scale = own[2].toDouble(), softcap = own[4].toDouble();
  if (!cache || queries.size(1) % cache->heads != 0 || window < 0 || softcap < 0) return {};
  const int64_t heads = queries.size(1), tokens = queries.size(2);
  at::Tensor sinks;
  if (!take_operand(own[1], queries, {heads}, sinks)) return {};

  at::Tensor out = empty_rows({cache->batch, tokens, heads}, cache->size, queries.scalar_type());
  if (out.numel() == 0) return out;
  if (cache->length == 0) return out.zero_();
  TORCH_CHECK_INDEX(holds_all_seen(*cache, tokens, window), "a cache of ", cache->capacity,
                    " slots, with ", cache->length, " tokens appended, does not hold all that ",
                    tokens, " queries attend to");
  const FloatRows rows(queries);
  kv_attention(
      {*cache, *float_type(queries.scalar_type()), rows.rows(), data_or_null(sinks),
       static_cast<float>(scale), window, static_cast<float>(softcap), out.mutable_data_ptr()},
      torch_threads());
  return out;
}

// rows, centroids
inline at::Tensor kv_read_op(Arguments arguments) {
  const at::Tensor& given = arguments[0].toTensor();
  at::Tensor centroids = arguments[1].toOptional<at::Tensor>().value_or(at::Tensor());
  if (!is_dense_cpu(given) || given.dim() != 2) return {};
  const bool packed = centroids.defined();
  const int64_t count = given.size(0), size = given.size(1) * (packed ? 2 : 1);
  if (!is_head_size(size) || given.scalar_type() != (packed ? at::kByte : at::kHalf)) return {};
  if (packed) {
    if (!is_array(centroids, at::kFloat, {kCacheLevels, size})) return {};
    centroids = centroids.contiguous();
  }

  const at::Tensor rows = given.contiguous();
  at::Tensor out = empty_rows({(count + kReadBlock - 1) / kReadBlock}, size, at::kFloat);
  kv_read({static_cast<const uint8_t*>(rows.const_data_ptr()),
           static_cast<const float*>(data_or_null(centroids)), count, size,
           static_cast<float*>(out.mutable_data_ptr())},
          torch_threads());
  return out;
}

}  // namespace metalq
