// Attention over a cache of latents. _ops/latent_attention.py says what it computes.
#pragma once

#include "../kernels.h"

namespace metalq {

// There is at least one token, and the caches and `keep` have room for them all.
struct LatentAttentionArgs {
  FloatType type;
  StridedRows queries;         // [batch, heads, tokens] rows of `key_size`
  StridedRows rotary_queries;  // [batch, heads, tokens] rows of `rotary_size`
  StridedRows latents;         // [batch, 1, tokens] rows of the weight's width
  StridedRows rotary_keys;     // [batch, 1, tokens] rows of `rotary_size`
  void* latent_cache;          // [batch, capacity, the weight's width]
  void* rotary_cache;          // [batch, capacity, rotary_size]
  int64_t capacity;
  int64_t key_size;
  int64_t rotary_size;
  int64_t value_size;
  int64_t length;
  const bool* keep;  // [batch, positions]
  int64_t positions;
  const FormatKernels* format;
  PackedMatrix weight;  // for each head, the rows of its key and then of its value
  float scale;
  Norm norm;         // with a null weight for none
  const float* cos;  // [batch, tokens, rotary_size / 2], or null
  const float* sin;  // alike
  bool parts_pairs;
  void* out;  // [batch, tokens, heads, value_size]
};

// These repeat _ops/latent_attention.py.
constexpr int64_t kLatentStep = 32, kLargestLatent = 512;
constexpr int64_t kRotaryKeyStep = 8, kLargestRotaryKey = 64;

void latent_attention(const LatentAttentionArgs& args, ThreadPool pool);

}  // namespace metalq

#ifdef METALQ_LATENT_ATTENTION_KERNELS

#include <limits>

#include "../cache/products.h"
#include "../norm.h"
#include "../parallel.h"

namespace metalq {
namespace {

using namespace kv;

constexpr FloatType kFloat = FloatType::kFloat32;
constexpr float kHidden = -std::numeric_limits<float>::infinity();
// The positions that are widened at a time, to be mixed.
constexpr int64_t kBlockPositions = 64;

// Every sum has a fixed order, whatever the number of threads.
class LatentAttention {
 public:
  LatentAttention(const LatentAttentionArgs& args, ThreadPool pool)
      : args_(args),
        pool_(pool),
        heads_(args.queries.sizes[1]),
        each_(args.queries.sizes[2]),
        tokens_(args.queries.sizes[0] * each_),
        size_(args.weight.width),
        width_(size_ + divide_up(args.rotary_size, kHeadSizeStep) * kHeadSizeStep),
        pitch_(divide_up(args.length + each_, kLanes) * kLanes),
        absorbed_(tokens_ * heads_ * width_),
        scores_(heads_ * pitch_),
        mixed_(tokens_ * heads_ * size_) {}

  void run() {
    const int64_t row_cycles = size_ * (4 + tokens_) / kLanes;
    for (int64_t token = 0; token < tokens_; ++token) store(token);
    for_each(heads_, args_.key_size * row_cycles, [&](int64_t head) { absorb(head); });
    for (int64_t token = 0; token < tokens_; ++token) {
      const int64_t end = args_.length + token % each_ + 1;
      for (oldest_ = 0; oldest_ + 1 < end && !is_kept(token, 0);) ++oldest_;
      const int64_t seen = end - oldest_, vectors = divide_up(seen, kLanes);
      for_each(vectors, (heads_ + 8) * width_, [&](int64_t i) { score(token, i * kLanes, seen); });
      for_each(heads_, 20 * vectors, [&](int64_t head) { weigh(head, vectors); });
      for_each(size_ / kLatentStep, (heads_ + 8) * vectors * kLatentStep,
               [&](int64_t i) { mix(token, i * kLatentStep, seen); });
    }
    for_each(heads_, args_.value_size * row_cycles, [&](int64_t head) { expand(head); });
  }

 private:
  template <class Body>
  void for_each(int64_t count, int64_t cycles, Body body) {
    balanced_for(pool_, count, 1, cycles, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(i);
    });
  }

  const void* vector_of(const StridedRows& rows, int64_t token, int64_t head = 0) const {
    return row_of(rows, args_.type, token / each_, head, token % each_);
  }

  void* slot_of(void* cache, int64_t size, int64_t token, int64_t position) const {
    return element(cache, args_.type, (token / each_ * args_.capacity + position) * size);
  }

  // These two count from `oldest_`.
  const void* seen_in(void* cache, int64_t size, int64_t token, int64_t index) const {
    return slot_of(cache, size, token, oldest_ + index);
  }

  bool is_kept(int64_t token, int64_t index) const {
    return args_.keep[token / each_ * args_.positions + oldest_ + index];
  }

  void rotate(const void* x, int64_t token, float* out) const {
    const int64_t pairs = args_.rotary_size / 2;
    float given[kLargestRotaryKey];
    convert(x, args_.type, args_.cos ? given : out, kFloat, args_.rotary_size);
    for (int64_t i = 0; args_.cos && i < pairs; ++i) {
      const float cos = args_.cos[token * pairs + i], sin = args_.sin[token * pairs + i];
      const float first = given[2 * i], second = given[2 * i + 1];
      out[args_.parts_pairs ? i : 2 * i] = first * cos - second * sin;
      out[args_.parts_pairs ? pairs + i : 2 * i + 1] = second * cos + first * sin;
    }
  }

  void store(int64_t token) {
    const FloatType type = args_.type;
    const int64_t position = args_.length + token % each_, rotary_size = args_.rotary_size;
    void* slot = slot_of(args_.latent_cache, size_, token, position);
    if (args_.norm.weight) {
      normalize(vector_of(args_.latents, token), type, args_.norm, slot, type, size_);
    } else {
      std::memcpy(slot, vector_of(args_.latents, token), size_ * size_of(type));
    }
    float key[kLargestRotaryKey];
    rotate(vector_of(args_.rotary_keys, token), token, key);
    convert(key, kFloat, slot_of(args_.rotary_cache, rotary_size, token, position), type,
            rotary_size);
  }

  // Calls body(first, count, rows) for some rows of a head's matrix, a few decoded ones at a time.
  template <class Body>
  void for_decoded(int64_t head, int64_t start, int64_t rows, Body body) const {
    alignas(Floats) float decoded[kLanes * kLargestLatent];
    const int64_t first_row = head * (args_.key_size + args_.value_size) + start;
    for_each_vector(rows, [&](int64_t first, int count) {
      PackedMatrix part = args_.weight;
      part.data += (first_row + first) * part.row_stride;
      part.rows = count;
      args_.format->dequantize({part, nullptr, count, kFloat, decoded}, kThisThread);
      body(first, count, FloatLevels{decoded, size_});
    });
  }

  void absorb(int64_t head) {
    const auto query_of = [&](int64_t token) {
      return absorbed_.data() + (token * heads_ + head) * width_;
    };
    for (int64_t token = 0; token < tokens_; ++token) {
      std::fill_n(query_of(token), width_, 0.0f);
      rotate(vector_of(args_.rotary_queries, token, head), token, query_of(token) + size_);
    }
    for_decoded(head, 0, args_.key_size, [&](int64_t first, int count, FloatLevels rows) {
      for (int64_t token = 0; token < tokens_; ++token) {
        const void* query = element(vector_of(args_.queries, token, head), args_.type, first);
        float factors[kLanes];
        convert(query, args_.type, factors, kFloat, count);
        mix_rows({factors, 0, count}, 1, rows, size_, query_of(token));
      }
    });
  }

  // Of one vector of positions, for every head.
  void score(int64_t token, int64_t first, int64_t seen) {
    alignas(Floats) float keys[kLanes * (kLargestLatent + kLargestRotaryKey)];
    const int64_t rotary_size = args_.rotary_size;
    const int count = std::min<int64_t>(kLanes, seen - first);
    Ints is_seen = {};
    for (int i = 0; i < count; ++i) {
      float* key = keys + i * width_;
      convert(seen_in(args_.latent_cache, size_, token, first + i), args_.type, key, kFloat, size_);
      convert(seen_in(args_.rotary_cache, rotary_size, token, first + i), args_.type, key + size_,
              kFloat, rotary_size);
      std::fill(key + size_ + rotary_size, key + width_, 0.0f);
      is_seen[i] = is_kept(token, first + i);
    }
    dot_rows(absorbed_.data() + token * heads_ * width_, heads_, FloatLevels{keys, width_}, count,
             width_, scores_.data() + first, pitch_);
    for (int64_t head = 0; head < heads_; ++head) {
      float* scores = scores_.data() + head * pitch_ + first;
      const Floats scaled = simd::load<Floats>(scores) * args_.scale;
      simd::store(scores, is_seen != 0 ? scaled : splat(kHidden));
    }
  }

  // Turns a head's scores into its weights.
  void weigh(int64_t head, int64_t vectors) {
    Floats* scores = reinterpret_cast<Floats*>(scores_.data() + head * pitch_);
    // Finite, so that a query which sees nothing has weights of zero.
    Floats peaks = splat(std::numeric_limits<float>::lowest()), totals = {};
    for (int64_t i = 0; i < vectors; ++i) peaks = larger(peaks, scores[i]);
    const float largest = largest_lane(peaks);
    for (int64_t i = 0; i < vectors; ++i) {
      totals += scores[i] = Exponential(scores[i] - largest).value();
    }
    const float total = sum_of_lanes(totals), inverse = total == 0 ? 0 : 1 / total;
    for (int64_t i = 0; i < vectors; ++i) scores[i] *= inverse;
  }

  // Of kLatentStep columns of the latents, for every head.
  void mix(int64_t token, int64_t column, int64_t seen) {
    alignas(Floats) float block[kBlockPositions * kLatentStep];
    FloatScratch sums(heads_ * kLatentStep);
    std::fill_n(sums.data(), heads_ * kLatentStep, 0.0f);
    for (int64_t first = 0; first < seen; first += kBlockPositions) {
      const int64_t count = std::min(kBlockPositions, seen - first);
      for (int64_t i = 0; i < count; ++i) {
        const void* latent = seen_in(args_.latent_cache, size_, token, first + i);
        float* row = block + i * kLatentStep;
        convert(element(latent, args_.type, column), args_.type, row, kFloat, kLatentStep);
        // A weight of zero would not hide a NaN.
        if (!is_kept(token, first + i)) std::fill_n(row, kLatentStep, 0.0f);
      }
      mix_rows({scores_.data() + first, pitch_, count}, heads_, FloatLevels{block, kLatentStep},
               kLatentStep, sums.data());
    }
    for (int64_t head = 0; head < heads_; ++head) {
      float* out = mixed_.data() + (head * tokens_ + token) * size_ + column;
      std::copy_n(sums.data() + head * kLatentStep, kLatentStep, out);
    }
  }

  void expand(int64_t head) {
    const int64_t value_size = args_.value_size;
    FloatScratch values(tokens_ * kLanes);
    for_decoded(head, args_.key_size, value_size, [&](int64_t first, int count, FloatLevels rows) {
      const float* latents = mixed_.data() + head * tokens_ * size_;
      dot_rows(latents, tokens_, rows, count, size_, values.data(), kLanes);
      for (int64_t token = 0; token < tokens_; ++token) {
        void* out = element(args_.out, args_.type, (token * heads_ + head) * value_size + first);
        convert(values.data() + token * kLanes, kFloat, out, args_.type, count);
      }
    });
  }

  const LatentAttentionArgs& args_;
  const ThreadPool pool_;
  // Tokens are numbered through the whole batch, and `each_` are of one sequence.
  const int64_t heads_, each_, tokens_;
  // Of a latent; of that with a padded rotary key; and of a head's scores.
  const int64_t size_, width_, pitch_;
  // The present token's first position that is not padding. Sums start there, as they would alone.
  int64_t oldest_ = 0;
  FloatScratch absorbed_;  // [tokens, heads, width]
  FloatScratch scores_;    // [heads, pitch], of one token
  FloatScratch mixed_;     // [heads, tokens, size]
};

}  // namespace

void latent_attention(const LatentAttentionArgs& args, ThreadPool pool) {
  LatentAttention(args, pool).run();
}

}  // namespace metalq

#endif  // METALQ_LATENT_ATTENTION_KERNELS

#ifdef METALQ_WITH_TORCH

#include "../tensors.h"

namespace metalq {

// Makes cosines or sines dense floats. False unless they have the dtype of `like` and this shape.
inline bool take_angles(const c10::IValue& argument,
                        const c10::IValue& like,
                        at::IntArrayRef shape,
                        at::Tensor& angles) {
  if (argument.isNone() || like.isNone()) return argument.isNone() && like.isNone();
  const at::Tensor& given = argument.toTensor();
  if (!is_float_rows(given) || !is_float_rows(like.toTensor())) return false;
  if (!goes_with(given, like.toTensor(), shape)) return false;
  angles = dense_as(given, at::kFloat);
  return true;
}

// queries, rotary_queries, latents, rotary_keys, latent_cache, rotary_cache, length, keep, packed,
// format, scale, norm_weight, norm_eps, norm_one_plus, cos, sin, parts_pairs
inline at::Tensor latent_attention_op(Arguments arguments) {
  const auto tensor = [&](int i) -> const at::Tensor& { return arguments[i].toTensor(); };
  const at::Tensor &queries = tensor(0), &latent_cache = tensor(4), &rotary_cache = tensor(5);
  const at::Tensor &packed = tensor(8), &mask = tensor(7);
  const FormatKernels* format = format_of(packed, arguments[9]);
  if (!format || packed.dim() != 2 || !is_float_rows(queries) || queries.dim() != 4) return {};
  if (!is_dense_cpu(rotary_cache) || rotary_cache.dim() != 4) return {};
  const int64_t batch = queries.size(0), heads = queries.size(1), tokens = queries.size(2);
  const int64_t key_size = queries.size(3), size = width_of(packed, *format);
  const int64_t capacity = rotary_cache.size(2), rotary_size = rotary_cache.size(3);
  if (heads == 0 || key_size == 0 || packed.size(0) % heads != 0 || capacity == 0) return {};
  const int64_t value_size = packed.size(0) / heads - key_size;
  if (value_size <= 0 || size % kLatentStep != 0 || size > kLargestLatent) return {};
  if (rotary_size == 0 || rotary_size % kRotaryKeyStep || rotary_size > kLargestRotaryKey)
    return {};

  at::Tensor norm, cos, sin;
  const bool fits =
      goes_with(tensor(1), queries, {batch, heads, tokens, rotary_size}) &&
      goes_with(tensor(2), queries, {batch, 1, tokens, size}) &&
      goes_with(tensor(3), queries, {batch, 1, tokens, rotary_size}) &&
      goes_with(latent_cache, queries, {batch, 1, capacity, size}) &&
      goes_with(rotary_cache, queries, {batch, 1, capacity, rotary_size}) &&
      latent_cache.is_contiguous() && rotary_cache.is_contiguous() &&
      is_array(tensor(6), at::kLong, {1}) && is_dense_cpu(mask) && mask.dim() == 2 &&
      is_array(mask, at::kBool, {batch, mask.size(1)}) &&
      take_operand(arguments[11], queries, {size}, norm) &&
      take_angles(arguments[14], arguments[15], {batch, tokens, rotary_size / 2}, cos) &&
      take_angles(arguments[15], arguments[14], {batch, tokens, rotary_size / 2}, sin);
  if (!fits || (arguments[16].toBool() && !cos.defined())) return {};

  at::Tensor out = at::detail::empty_cpu({batch, tokens, heads, value_size}, queries.scalar_type());
  if (out.numel() == 0) return out;
  const int64_t length = *static_cast<const int64_t*>(tensor(6).const_data_ptr());
  TORCH_CHECK_INDEX(length >= 0 && length <= std::min(capacity, mask.size(1)) - tokens, tokens,
                    " tokens from position ", length, " do not fit a cache of ", capacity,
                    " slots and a mask of ", mask.size(1), " positions");
  const at::Tensor keep = mask.contiguous();
  const FloatRows rows[] = {FloatRows(queries), FloatRows(tensor(1)), FloatRows(tensor(2)),
                            FloatRows(tensor(3))};
  const PackedRows weight(packed, *format);
  const auto real = [&](int i) { return static_cast<float>(arguments[i].toDouble()); };
  latent_attention({*float_type(queries.scalar_type()),
                    rows[0].rows(),
                    rows[1].rows(),
                    rows[2].rows(),
                    rows[3].rows(),
                    latent_cache.mutable_data_ptr(),
                    rotary_cache.mutable_data_ptr(),
                    capacity,
                    key_size,
                    rotary_size,
                    value_size,
                    length,
                    static_cast<const bool*>(keep.const_data_ptr()),
                    keep.size(1),
                    format,
                    weight.matrix(),
                    real(10),
                    {data_or_null(norm), real(12), arguments[13].toBool()},
                    static_cast<const float*>(data_or_null(cos)),
                    static_cast<const float*>(data_or_null(sin)),
                    arguments[16].toBool(),
                    out.mutable_data_ptr()},
                   torch_threads());
  return out;
}

const Operator<latent_attention_op> kLatentAttention("_latent_attention");

}  // namespace metalq

#endif  // METALQ_WITH_TORCH
