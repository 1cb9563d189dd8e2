// Rotates and encodes new keys and values into the cache. A simdgroup takes one vector.
#include "kv_codes.h"
#include "kv_rotation.h"
#include "strided_rows.h"

struct AppendParams {
  StridedRows keys;
  StridedRows values;
  long capacity;
  long has_keep;
};

// Writes the codes, and returns the scale at which they have the vector's own norm.
template <typename Codes, typename Table, uint SIZE>
INLINE float encode_vector(const thread float* rotated,
                           const device float* centroids,
                           device uchar* codes,
                           uint lane) {
  constexpr uint COUNT = Pairs<SIZE>::COUNT;
  constexpr float TINY = 1.17549435e-38f;
  float units[COUNT];
  float largest = 0.0f;
  UNROLL for (uint i = 0; i < COUNT; ++i) {
    units[i] = rotated[i];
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
  using Own = Pairs<SIZE>;
  using Rotate = Rotation<SIZE, SIMDGROUPS, SIMDGROUPS>;
  threadgroup float room[Rotate::ROOM_FLOATS];

  const long held = length[0];
  const uint vector = tile * SIMDGROUPS + simdgroup;
  const uint rows = uint(params.keys.count);
  const uint row = min(vector / 2, rows - 1);
  const bool is_value = vector % 2 == 1;
  const uint tokens = uint(params.keys.inner_size);
  const uint head = row / tokens;
  const device T* given = is_value ? values + offset_of_row(row, params.values)
                                   : keys + offset_of_row(row, params.keys);
  float own[Own::COUNT];
  UNROLL for (uint i = 0; i < Own::COUNT; ++i) {
    const uint coordinate = Own::clamped(i, lane);
    const ulong channel = head * ulong(SIZE) + coordinate;
    const float value = float(given[coordinate]);
    const float centred = (value - key_mean[channel]) * key_gain[channel];
    own[i] = (is_value ? value : centred) * Rotate::factor(rotation, coordinate);
  }
  Rotate::mix(own, rotation, room, simdgroup, lane);
  if (vector / 2 >= rows) return;

  const ulong slot =
      head * ulong(params.capacity) + (uint(held) + row % tokens) % uint(params.capacity);
  float scale;
  if (is_value) {
    device uchar* codes = value_codes + slot * (SIZE * ValueCodes::BITS / 8);
    scale = encode_vector<ValueCodes, Table, SIZE>(own, centroids, codes, lane);
  } else {
    device uchar* codes = key_codes + slot * (SIZE * KeyCodes::BITS / 8);
    scale = encode_vector<KeyCodes, Table, SIZE>(own, centroids, codes, lane);
  }
  if (lane != 0) return;
  const uint sequence = head / uint(params.keys.middle_size);
  if (params.has_keep != 0 && keep[sequence * ulong(tokens) + row % tokens] == 0) {
    scale = is_value ? 0.0f : -1.0f;
  }
  scales[2 * slot + vector % 2] = scale;
  if (vector == 0) new_length[0] = held + long(tokens);
}
