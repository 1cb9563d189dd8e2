// Experts for a prompt: a tiled matmul over the tiles that moe_place.metal lists. It gathers each
// tile's rows of x, and scatters its results to their entries' rows of y.
#include "expert_params.h"
#include "routing.h"
#include "tile_shape.h"

template <typename T, bool WIDE, typename Gate, bool WAVE>
struct ExpertPlaces {
  enum : uint { IS_STRIDED = 0 };
  PackedRow<WIDE> weight;
  uint matrix;
  uint first_row;
  const device T* x;
  const device int* entries;
  uint tokens;
  constant ExpertParams* params;

  INLINE static PackedRow<WIDE> row(const thread ExpertPlaces& at, uint row) {
    PackedRow<WIDE> found = at.weight;
    found.bytes += weight_offset_of<Gate, WAVE>(at.matrix, at.first_row + row, *at.params);
    return found;
  }
  INLINE static const device T* token(const thread ExpertPlaces& at, uint token) {
    return at.x + x_offset_of(uint(at.entries[min(token, at.tokens - 1)]), *at.params);
  }
  INLINE static WeightColumns<WIDE> columns(const thread ExpertPlaces& at) {
    const ulong stride = ulong(at.params->weight_stride);
    PackedRow<WIDE> top = at.weight;
    top.bytes += at.matrix * stride * at.weight.width;
    top.width = uint(at.params->outputs);
    return {top, stride, at.weight.width, at.first_row / GROUP_VALUES, 0};
  }
};

template <typename Units, typename Shape, typename T, typename Gate, bool WAVE>
kernel void gather_qmm(const device T* x [[buffer(0)]],
                       const device uchar* weight [[buffer(1)]],
                       const device T* bias [[buffer(2)]],
                       const device RouteTile* tiles [[buffer(3)]],
                       const device int* slots [[buffer(4)]],
                       device T* y [[buffer(5)]],
                       const device int* slot_table [[buffer(6)]],
                       constant ExpertParams& params [[buffer(7)]],
                       uint tile [[threadgroup_position_in_grid]],
                       uint simdgroup [[simdgroup_index_in_threadgroup]],
                       uint lane [[thread_index_in_simdgroup]]) {
  using Tiled = TiledProduct<Units, Shape>;
  using Format = typename Shape::Format;
  constexpr uint TOKENS = Shape::TOKENS;
  constexpr uint ROWS = Shape::ROWS;
  constexpr uint SIMD_OUTPUTS = Shape::SIMD_ROWS / Gate::PARTS;
  threadgroup uint codebook[Format::Codebook::WORDS + 1];
  threadgroup uint4 staging[Tiled::STAGING_WORDS];

  const uint outputs = uint(params.outputs);
  const uint row_tiles = divide_up(outputs * Gate::PARTS, ROWS);
  const uint route_tile = tile / row_tiles;
  const uint first_row = tile % row_tiles * ROWS;
  // The host launches for the most tiles that any routing could need.
  const uint count = uint(tiles[route_tile].entries);
  if (count == 0) return;
  const uint expert = uint(tiles[route_tile].expert);
  const device int* entries = slots + route_tile * TOKENS;

  const uint thread_index = simdgroup * LANES + lane;
  const int matrix = WAVE ? slot_table[expert] : int(expert);
  if (WAVE && is_bad_slot(matrix, params)) {
    if (matrix == NOT_IN_WAVE) return;
    constexpr uint TILE_OUTPUTS = ROWS / Gate::PARTS;
    for (uint i = thread_index; i < count * TILE_OUTPUTS; i += Shape::THREADS) {
      const uint output = first_row / Gate::PARTS + i % TILE_OUTPUTS;
      if (output < outputs) {
        y[y_offset_of(uint(entries[i / TILE_OUTPUTS]), output, params)] = static_cast<T>(NAN);
      }
    }
    return;
  }

  stage_codebook<typename Format::Codebook, Shape::THREADS>(codebook, thread_index);
  const uint width = uint(params.width);
  const ExpertPlaces<T, Shape::WIDE, Gate, WAVE> places = {
      {weight, width, codebook}, uint(matrix), first_row, x, entries, count, &params};
  typename Tiled::Sums sums;
  const uint live = TOKENS == LIVE_STEP ? TOKENS : divide_up(count, LIVE_STEP) * LIVE_STEP;
  Tiled::multiply(sums, places, {0, divide_up(width, GROUP_VALUES), live}, staging, simdgroup,
                  lane);
  if (Shape::SHARERS > 1 && simdgroup >= Shape::SIMDGROUPS) return;

  const uint first_output = (first_row + Shape::first_row(simdgroup)) / Gate::PARTS;
  UNROLL for (uint s = 0; s < Shape::SIMD_TOKENS / 8; ++s) {
    const uint first_slot = Shape::first_token(simdgroup) + 8 * s;
    if (first_slot >= count) return;
    const threadgroup float* strip = Tiled::strip(sums, s, staging, simdgroup, lane);
    for (uint i = lane; i < 8 * SIMD_OUTPUTS; i += LANES) {
      const uint slot = first_slot + i / SIMD_OUTPUTS;
      const uint output = first_output + i % SIMD_OUTPUTS;
      if (slot < count && output < outputs) {
        const threadgroup float* parts =
            strip + i / SIMD_OUTPUTS * Tiled::STRIP_STRIDE + i % SIMD_OUTPUTS * Gate::PARTS;
        const float gated = Gate::apply(parts[0], parts[Gate::PARTS - 1]);
        y[y_offset_of(uint(entries[slot]), output, params)] =
            static_cast<T>(gated + bias_at(bias, expert, output, params));
      }
    }
  }
}
