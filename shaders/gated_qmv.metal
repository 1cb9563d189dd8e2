// The gate's mat-vec and up's in one launch, with the gate applied. SHARERS simdgroups take some of
// the gate's rows, and the next SHARERS the same rows of up, so the two formats may differ.
#include "joint_params.h"

template <typename GateProduct,
          typename UpProduct,
          typename Gate,
          typename Norm,
          typename T,
          bool WIDE,
          uint TOKENS,
          uint ROWS,
          uint SIMDGROUPS,
          uint SHARERS>
kernel void gated_qmv(const device T* x [[buffer(0)]],
                      const device uchar* gate [[buffer(1)]],
                      const device uchar* up [[buffer(2)]],
                      const device T* gate_bias [[buffer(3)]],
                      const device T* up_bias [[buffer(4)]],
                      const device T* norm_weight [[buffer(5)]],
                      device T* y [[buffer(6)]],
                      constant JointParams& params [[buffer(7)]],
                      uint tile [[threadgroup_position_in_grid]],
                      uint simdgroup [[simdgroup_index_in_threadgroup]],
                      uint lane [[thread_index_in_simdgroup]]) {
  using In = Operands<T, WIDE, TOKENS, ROWS>;
  using Merge = Shares<Norm, In::OUTPUTS>;
  using GateCodebook = typename GateProduct::Codebook;
  using UpCodebook = typename UpProduct::Codebook;
  constexpr uint TEAM = 2 * SHARERS;
  constexpr bool ARE_ALIKE = is_same_v<GateProduct, UpProduct>;
  constexpr uint UP_START = ARE_ALIKE ? 0 : uint(GateCodebook::WORDS);
  static_assert(SIMDGROUPS % TEAM == 0, "an output's simdgroups are in one threadgroup");
  threadgroup uint codebooks[UP_START + UpCodebook::WORDS + 1];
  threadgroup float shares[SIMDGROUPS * Merge::FLOATS];
  const uint thread_index = simdgroup * LANES + lane;
  stage_codebook<UpCodebook, SIMDGROUPS * LANES>(codebooks + UP_START, thread_index);
  if (!ARE_ALIKE) stage_codebook<GateCodebook, SIMDGROUPS * LANES>(codebooks, thread_index);

  const uint token_count = uint(params.tokens);
  const uint row_count = uint(params.first.rows);
  const uint token_tiles = divide_up(token_count, TOKENS);
  const uint first_token = tile % token_tiles * TOKENS;
  const uint first_row = (tile / token_tiles * (SIMDGROUPS / TEAM) + simdgroup / TEAM) * ROWS;
  const bool is_up = simdgroup % TEAM >= SHARERS;

  In in;
  In::set_rows(in, {is_up ? up : gate, uint(params.width), codebooks + (is_up ? UP_START : 0)},
               is_up ? params.second.stride : params.first.stride, first_row, row_count);
  In::set_tokens(in, x, params.x_stride, first_token, token_count);
  in.norm_weight = norm_weight;
  const uint share = simdgroup % SHARERS;
  const OutputSum own = ARE_ALIKE || is_up ? sum_share<UpProduct, Norm, SHARERS>(in, share, lane)
                                           : sum_share<GateProduct, Norm, SHARERS>(in, share, lane);
  Merge::publish(own, shares, simdgroup, lane);

  const uint token = first_token + lane / ROWS;
  const uint row = first_row + lane % ROWS;
  if (simdgroup % TEAM == 0 && lane < In::OUTPUTS && token < token_count && row < row_count) {
    const OutputSum none = {0.0f, 0.0f};
    const OutputSum gate_sum = Merge::template add<SHARERS>(none, shares, simdgroup, lane);
    const OutputSum up_sum = Merge::template add<SHARERS>(none, shares, simdgroup + SHARERS, lane);
    y[token * ulong(row_count) + row] = static_cast<T>(Gate::apply(
        normalised<Norm>(gate_sum, params) + bias_at(gate_bias, row, params.first.has_bias),
        normalised<Norm>(up_sum, params) + bias_at(up_bias, row, params.second.has_bias)));
  }
}
