// Experts for a prompt: a tiled matmul over the tiles that moe_place.metal lists. It gathers each
// tile's rows of x, and scatters its results to their entries' rows of y.
#include "expert_params.h"
#include "routing.h"
#include "tiled.h"

template <typename Format,
          typename T,
          bool WIDE,
          typename Element,
          typename Gate,
          bool WAVE,
          uint TOKENS,
          uint ROWS,
          uint DEPTH,
          uint SIMD_TOKENS,
          uint SIMD_ROWS>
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
  using Tiled = TiledProduct<Format, T, WIDE, Element, TOKENS, ROWS, DEPTH, SIMD_TOKENS, SIMD_ROWS>;
  using Weights = typename Tiled::Weights;
  using Tokens = typename Tiled::Tokens;
  constexpr uint SIMD_OUTPUTS = SIMD_ROWS / Gate::PARTS;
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
    for (uint i = thread_index; i < count * TILE_OUTPUTS; i += Tiled::THREADS) {
      const uint output = first_row / Gate::PARTS + i % TILE_OUTPUTS;
      if (output < outputs) {
        y[y_offset_of(uint(entries[i / TILE_OUTPUTS]), output, params)] = static_cast<T>(NAN);
      }
    }
    return;
  }

  stage_codebook<typename Format::Codebook, Tiled::THREADS>(codebook, thread_index);
  const uint width = uint(params.width);
  PackedRow<WIDE> rows[Weights::PASSES];
  UNROLL for (uint pass = 0; pass < Weights::PASSES; ++pass) {
    const uint row = first_row + Weights::row_of(thread_index, pass);
    rows[pass] = {weight + weight_offset_of<Gate, WAVE>(uint(matrix), row, params), width,
                  codebook};
  }
  ulong x_offsets[Tokens::RUNS];
  UNROLL for (uint j = 0; j < Tokens::RUNS; ++j) {
    const uint slot = min(Tokens::token_of(thread_index, j), count - 1);
    x_offsets[j] = x_offset_of(uint(entries[slot]), params);
  }

  typename Tiled::Sums sums;
  const uint live = TOKENS == LIVE_STEP ? TOKENS : divide_up(count, LIVE_STEP) * LIVE_STEP;
  Tiled::multiply(sums, rows, x, x_offsets, live, 0, divide_up(width, GROUP_VALUES), staging,
                  simdgroup, lane);

  const uint first_output = (first_row + Tiled::first_row(simdgroup)) / Gate::PARTS;
  UNROLL for (uint s = 0; s < SIMD_TOKENS / 8; ++s) {
    const uint first_slot = Tiled::first_token(simdgroup) + 8 * s;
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
