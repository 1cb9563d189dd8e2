// Multiplies each query by the transpose of its head's key matrix, so that it can be scored against
// the latents themselves. A threadgroup makes TEAM runs of one result, and each team of that many
// lanes takes other rows of the matrix. After those comes a threadgroup for each token to cache.
#include "decoder.h"
#include "latent.h"

// A lane turns one pair of neighbours.
template <typename T, typename Angle, typename Out>
INLINE void write_rotated(const device T* x,
                          const device Angle* cosines,
                          const device Angle* sines,
                          device Out* out,
                          float scale,
                          uint token,
                          uint pair,
                          constant LatentParams& params) {
  const uint pairs = uint(params.rotary_keys.width) / 2;
  if (pair >= pairs) return;
  float first = float(x[2 * pair]), second = float(x[2 * pair + 1]);
  if (params.is_rotated != 0) {
    const float cosine = float(cosines[offset_of_row(token, params.cosines) + pair]);
    const float sine = float(sines[offset_of_row(token, params.sines) + pair]);
    const float turned = fma(first, cosine, -second * sine);
    second = fma(second, cosine, first * sine);
    first = turned;
  }
  const bool is_parted = params.parts_pairs != 0;
  out[is_parted ? pair : 2 * pair] = static_cast<Out>(first * scale);
  out[is_parted ? pairs + pair : 2 * pair + 1] = static_cast<Out>(second * scale);
}

// A thread takes every THREADS-th value. `squares` has a place for each simdgroup.
template <uint THREADS, typename T>
INLINE void write_latent(const device T* latent,
                         const device T* norm,
                         device T* slot,
                         threadgroup float* squares,
                         uint thread_index,
                         constant LatentParams& params) {
  const uint size = uint(params.latents.width);
  float sum = 0.0f;
  for (uint i = thread_index; i < size; i += THREADS) {
    sum = fma(float(latent[i]), float(latent[i]), sum);
  }
  sum = simd_sum(sum);
  if (thread_index % LANES == 0) squares[thread_index / LANES] = sum;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  sum = 0.0f;
  UNROLL for (uint s = 0; s < THREADS / LANES; ++s) { sum += squares[s]; }
  const float scale = rsqrt(sum / float(size) + float_param(params.eps));
  for (uint i = thread_index; i < size; i += THREADS) {
    float value = float(latent[i]);
    if (params.has_norm != 0) value *= scale * (float(norm[i]) + float(params.norm_one_plus));
    slot[i] = static_cast<T>(value);
  }
}

template <typename Format, typename T, typename Angle, uint TEAM, uint SIMDGROUPS>
kernel void latent_absorb(const device T* queries [[buffer(0)]],
                          const device T* rotary_queries [[buffer(1)]],
                          const device T* latents [[buffer(2)]],
                          const device T* rotary_keys [[buffer(3)]],
                          device T* latent_cache [[buffer(4)]],
                          device T* rotary_cache [[buffer(5)]],
                          const device long* lengths [[buffer(6)]],
                          const device uchar* weight [[buffer(7)]],
                          const device T* norm [[buffer(8)]],
                          const device Angle* cosines [[buffer(9)]],
                          const device Angle* sines [[buffer(10)]],
                          device float* absorbed [[buffer(11)]],
                          constant LatentParams& params [[buffer(12)]],
                          uint tile [[threadgroup_position_in_grid]],
                          uint simdgroup [[simdgroup_index_in_threadgroup]],
                          uint lane [[thread_index_in_simdgroup]]) {
  constexpr uint THREADS = SIMDGROUPS * LANES;
  constexpr uint TEAMS = THREADS / TEAM;
  constexpr uint COLUMNS = TEAM * RUN_VALUES;
  // The rows whose loads overlap.
  constexpr uint DEPTH = 4;
  threadgroup uint codebook[Format::Codebook::WORDS + 1];
  threadgroup float shares[SIMDGROUPS * COLUMNS];
  const uint thread_index = simdgroup * LANES + lane;
  stage_codebook<typename Format::Codebook, THREADS>(codebook, thread_index);

  const uint size = uint(params.latents.width), rotary_size = uint(params.rotary_keys.width);
  const uint tiles = divide_up(size, COLUMNS), query = tile / tiles;
  if (query >= uint(params.queries.count)) {
    const uint token = tile - uint(params.queries.count) * tiles;
    const uint seen = seen_by(token, lengths[0], params);
    if (seen == 0) return;
    const ulong slot = first_slot_of(token, params) + seen - 1;
    write_rotated(rotary_keys + offset_of_row(token, params.rotary_keys), cosines, sines,
                  rotary_cache + slot * rotary_size, 1.0f, token, thread_index, params);
    write_latent<THREADS>(latents + offset_of_row(token, params.latents), norm,
                          latent_cache + slot * size, shares, thread_index, params);
    return;
  }

  const float scale = float_param(params.scale) * LOG2_E;
  const uint first_column = tile % tiles * COLUMNS, rows = uint(params.queries.width);
  device float* out = absorbed + query * ulong(size + rotary_size);
  if (first_column == 0) {
    write_rotated(rotary_queries + offset_of_row(query, params.rotary_queries), cosines, sines,
                  out + size, scale, query / uint(params.heads), thread_index, params);
  }

  const uint run = min(first_column / RUN_VALUES + lane % TEAM, size / RUN_VALUES - 1);
  const device T* factors = queries + offset_of_row(query, params.queries);
  const device uchar* matrix = weight + offset_of_weights(query, 0, params);
  float sums[RUN_VALUES];
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] = 0.0f; }
  for (uint first = thread_index / TEAM; first < rows; first += DEPTH * TEAMS) {
    UNROLL for (uint d = 0; d < DEPTH; ++d) {
      const uint row = min(first + d * TEAMS, rows - 1);
      const float factor = first + d * TEAMS < rows ? float(factors[row]) : 0.0f;
      const PackedRow<true> packed = {matrix + row * ulong(params.weight_stride), size, codebook};
      float values[RUN_VALUES];
      Format::decode(packed, run / GROUP_RUNS, run % GROUP_RUNS, values);
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] = fma(factor, values[i], sums[i]); }
    }
  }
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
    const float sum = sum_across<TEAM, LANES>(sums[i]);
    if (lane < TEAM) shares[simdgroup * COLUMNS + lane * RUN_VALUES + i] = sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  if (thread_index >= min(COLUMNS, size - first_column)) return;
  float sum = 0.0f;
  UNROLL for (uint s = 0; s < SIMDGROUPS; ++s) { sum += shares[s * COLUMNS + thread_index]; }
  out[first_column + thread_index] = sum * scale;
}
