// Summarises the logits for draw_token.metal, with a simdgroup for each block.
#include "draw.h"

template <typename T>
kernel void draw_blocks(const device T* logits [[buffer(0)]],
                        const device float* noise [[buffer(1)]],
                        device uint4* quads [[buffer(2)]],
                        device uint* maxima [[buffer(3)]],
                        device uint4* summaries [[buffer(4)]],
                        constant DrawParams& params [[buffer(5)]],
                        uint tile [[threadgroup_position_in_grid]],
                        uint simdgroup [[simdgroup_index_in_threadgroup]],
                        uint lane [[thread_index_in_simdgroup]]) {
  const uint vocabulary = uint(params.choice.vocabulary);
  const uint tiles = uint(params.choice.tiles);
  const ulong row = tile / tiles;
  const ulong block = ulong(tile) * CHOICE_SIMDGROUPS + simdgroup;
  const uint first = (tile % tiles * CHOICE_THREADS + simdgroup * LANES + lane) * QUAD_TOKENS;

  uint keys[QUAD_TOKENS];
  float noises[QUAD_TOKENS];
  uint highest = 0;
  UNROLL for (uint i = 0; i < QUAD_TOKENS; ++i) {
    const uint token = min(first + i, vocabulary - 1);
    const float logit = float(logits[row * ulong(params.choice.stride) + token]);
    noises[i] = noise[row * vocabulary + token];
    keys[i] = key_of(first + i < vocabulary ? logit : -INFINITY);
    highest = max(highest, keys[i]);
  }
  quads[block * LANES + lane] = uint4(keys[0], keys[1], keys[2], keys[3]);
  highest = simd_max(highest);

  // A finite top gives a block of -inf weights of zero, not NaN.
  const Scale scale = {value_of(max(highest, key_of(-INFINITY) + 1)), float_param(params.coldness)};
  Best best = no_best();
  float mass = 0.0f;
  UNROLL for (uint i = 0; i < QUAD_TOKENS; ++i) {
    const float weight = weight_of(keys[i], scale);
    mass += weight;
    best = better(best, Best{speed_of(weight, noises[i]), first + i});
  }
  mass = simd_sum(mass);
  best = simd_best(best);

  if (lane == 0) maxima[block] = highest;
  UNROLL for (uint i = 0; i < QUAD_TOKENS; ++i) {
    if (first + i == best.token) {
      summaries[block] = pack(Summary{best.token, keys[i], noises[i], mass});
    }
  }
}
