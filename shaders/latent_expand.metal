// A threadgroup joins one query's splits, in a fixed order, and multiplies the weighted latent by
// some rows of its head's value matrix: ROWS for each simdgroup.
#include "decoder.h"
#include "latent.h"

// Leaves the weighted latent in `joined`, and returns the sum of the weights. A team of TEAM lanes
// takes that many runs, and the teams of a simdgroup take different splits.
template <uint TEAM>
INLINE float join_splits(const device float* saved,
                         uint splits,
                         uint size,
                         threadgroup uint4* joined,
                         uint simdgroup,
                         uint lane) {
  constexpr uint TEAMS = LANES / TEAM;
  // The splits whose loads overlap.
  constexpr uint DEPTH = 4;
  const uint pitch = size + SPLIT_EXTRAS, run = simdgroup * TEAM + lane % TEAM;
  const uint column = min(run * RUN_VALUES, size - RUN_VALUES);
  float largest = NO_SCORE;
  for (uint split = lane; split < splits; split += LANES) {
    largest = max(largest, saved[split * pitch + size + SPLIT_LARGEST]);
  }
  largest = simd_max(largest);

  float sums[RUN_VALUES], total = 0.0f;
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] = 0.0f; }
  for (uint first = lane / TEAM; first < splits; first += DEPTH * TEAMS) {
    UNROLL for (uint d = 0; d < DEPTH; ++d) {
      const device float* own = saved + min(first + d * TEAMS, splits - 1) * pitch;
      const float fade = exp2(own[size + SPLIT_LARGEST] - largest);
      const float weight = first + d * TEAMS < splits ? fade : 0.0f;
      float values[RUN_VALUES];
      widen(read_run<true>(own, column, size), values);
      total = fma(weight, own[size + SPLIT_TOTAL], total);
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] = fma(weight, values[i], sums[i]); }
    }
  }
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] = sum_across<TEAM, LANES>(sums[i]); }
  if (lane < TEAM) write_staged(joined + 2 * run, sums);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return sum_across<TEAM, LANES>(total);
}

// A latent has up to TEAM * SIMDGROUPS runs.
template <typename Format, typename T, uint TEAM, uint ROWS, uint SIMDGROUPS>
kernel void latent_expand(const device float* partial [[buffer(0)]],
                          const device long* lengths [[buffer(1)]],
                          const device uchar* weight [[buffer(2)]],
                          const device uchar* keep [[buffer(3)]],
                          device T* y [[buffer(4)]],
                          constant LatentParams& params [[buffer(5)]],
                          uint tile [[threadgroup_position_in_grid]],
                          uint simdgroup [[simdgroup_index_in_threadgroup]],
                          uint lane [[thread_index_in_simdgroup]]) {
  threadgroup uint codebook[Format::Codebook::WORDS + 1];
  threadgroup uint4 joined[2 * TEAM * SIMDGROUPS];
  stage_codebook<typename Format::Codebook, SIMDGROUPS * LANES>(codebook, simdgroup * LANES + lane);

  const uint size = uint(params.latents.width), rows = uint(params.value_size);
  const uint tiles = divide_up(rows, SIMDGROUPS * ROWS), query = tile / tiles;
  const uint token = query / uint(params.heads), seen = seen_by(token, lengths[0], params);
  const uint count = seen - first_seen(keep, token, seen, lane, params);
  const float total =
      join_splits<TEAM>(partial + offset_of_split(query, 0, params),
                        divide_up(count, share_of(count, params)), size, joined, simdgroup, lane);

  const uint first_row = (tile % tiles * SIMDGROUPS + simdgroup) * ROWS;
  const device uchar* matrix =
      weight + offset_of_weights(query, uint(params.queries.width), params);
  float sums[ROWS];
  UNROLL for (uint r = 0; r < ROWS; ++r) { sums[r] = 0.0f; }
  for (uint run = lane; run < size / RUN_VALUES; run += LANES) {
    float latent[RUN_VALUES];
    read_staged(joined + 2 * run, latent);
    UNROLL for (uint r = 0; r < ROWS; ++r) {
      const ulong offset = min(first_row + r, rows - 1) * ulong(params.weight_stride);
      const PackedRow<true> packed = {matrix + offset, size, codebook};
      float values[RUN_VALUES];
      Format::decode(packed, run / GROUP_RUNS, lane % GROUP_RUNS, values);
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[r] = fma(values[i], latent[i], sums[r]); }
    }
  }

  const float inverse = seen == 0 ? NAN : inverse_of_total(total);
  UNROLL for (uint r = 0; r < ROWS; ++r) {
    const float value = simd_sum(sums[r]) * inverse;
    if (lane == 0 && first_row + r < rows) {
      y[query * ulong(rows) + first_row + r] = static_cast<T>(value);
    }
  }
}
