// Rotates and encodes new keys and values into the cache. A threadgroup takes one vector.
#include "kv_codes.h"
#include "kv_rotation.h"
#include "strided_rows.h"

struct AppendParams {
  StridedRows keys;
  StridedRows values;
  long capacity;
  long has_keep;
};

// A simdgroup writes the codes, and returns the scale at which they have the vector's own norm.
template <typename Codes, typename Table, typename Rotate, uint SIZE>
INLINE float encode_vector(const threadgroup float* parts,
                           const device float* centroids,
                           device uchar* codes,
                           uint lane) {
  // A lane takes pairs of coordinates, which may share a byte.
  constexpr uint COUNT = (SIZE / 2 + LANES - 1) / LANES * 2;
  constexpr float TINY = 1.17549435e-38f;
  float units[COUNT];
  float largest = 0.0f;
  UNROLL for (uint i = 0; i < COUNT; ++i) {
    const uint coordinate = 2 * (lane + i / 2 * LANES) + i % 2;
    units[i] = coordinate < SIZE ? Rotate::total(parts, coordinate) : 0.0f;
    largest = max(largest, fabs(units[i]));
  }
  largest = simd_max(largest);
  float squares = 0.0f;
  UNROLL for (uint i = 0; i < COUNT; ++i) {
    units[i] /= max(largest, TINY);
    squares = fma(units[i], units[i], squares);
  }
  squares = simd_sum(squares);

  const float gain = rsqrt(max(squares / float(SIZE), TINY));
  float level_squares = 0.0f;
  UNROLL for (uint i = 0; i < COUNT; i += 2) {
    const uint pair = lane + i / 2 * LANES;
    if (2 * pair >= SIZE) continue;
    uint bits = 0;
    UNROLL for (uint j = 0; j < 2; ++j) {
      float level;
      const float unit = units[i + j];
      bits |= Codes::template encode<Table>(unit, unit * gain, centroids, 2 * pair + j, level)
              << (j * Codes::BITS);
      level_squares = fma(level, level, level_squares);
    }
    codes[pair * Codes::BITS / 4] = uchar(bits);
    if (Codes::BITS == 8) codes[2 * pair + 1] = uchar(bits >> 8);
  }
  return largest * sqrt(squares / max(simd_sum(level_squares), TINY));
}

template <typename T,
          typename KeyCodes,
          typename ValueCodes,
          uint SIZE,
          bool PER_COORDINATE,
          uint SIMDGROUPS>
kernel void kv_append(device uchar* key_codes [[buffer(0)]],
                      device uchar* value_codes [[buffer(1)]],
                      device float* scales [[buffer(2)]],
                      const device long* length [[buffer(3)]],
                      const device float* rotation [[buffer(4)]],
                      const device float* centroids [[buffer(5)]],
                      const device float* key_mean [[buffer(6)]],
                      const device float* key_gain [[buffer(7)]],
                      const device T* keys [[buffer(8)]],
                      const device T* values [[buffer(9)]],
                      const device uchar* keep [[buffer(10)]],
                      device long* new_length [[buffer(11)]],
                      constant AppendParams& params [[buffer(12)]],
                      uint tile [[threadgroup_position_in_grid]],
                      uint simdgroup [[simdgroup_index_in_threadgroup]],
                      uint lane [[thread_index_in_simdgroup]]) {
  using Table = Centroids<SIZE, PER_COORDINATE>;
  using Rotate = Rotation<SIZE, SIMDGROUPS>;
  threadgroup float vector[SIZE];
  threadgroup float parts[Rotate::PART_FLOATS];

  const uint row = tile / 2;
  const bool is_value = tile % 2 == 1;
  const uint tokens = uint(params.keys.inner_size);
  const uint head = row / tokens;
  const uint coordinate = min(simdgroup * LANES + lane, SIZE - 1);
  const ulong channel = head * ulong(SIZE) + coordinate;
  const float own =
      is_value ? float(values[offset_of_row(row, params.values) + coordinate])
               : (float(keys[offset_of_row(row, params.keys) + coordinate]) - key_mean[channel]) *
                     key_gain[channel];
  Rotate::apply(own, rotation, vector, parts, simdgroup, lane);
  if (simdgroup != 0) return;

  const ulong slot =
      head * ulong(params.capacity) + (uint(length[0]) + row % tokens) % uint(params.capacity);
  float scale;
  if (is_value) {
    device uchar* codes = value_codes + slot * (SIZE * ValueCodes::BITS / 8);
    scale = encode_vector<ValueCodes, Table, Rotate, SIZE>(parts, centroids, codes, lane);
  } else {
    device uchar* codes = key_codes + slot * (SIZE * KeyCodes::BITS / 8);
    scale = encode_vector<KeyCodes, Table, Rotate, SIZE>(parts, centroids, codes, lane);
  }
  if (lane != 0) return;
  const uint sequence = head / uint(params.keys.middle_size);
  if (params.has_keep != 0 && keep[sequence * ulong(tokens) + row % tokens] == 0) {
    scale = is_value ? 0.0f : -1.0f;
  }
  scales[2 * slot + tile % 2] = scale;
  if (tile == 0) new_length[0] = length[0] + long(tokens);
}
