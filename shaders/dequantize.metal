// Decodes whole rows: all of them in order, or those that a list of ids names.
#include "decoder.h"

struct DequantizeParams {
  long out_rows;
  long table_rows;
  long width;
  long weight_stride;  // in bytes
};

// A simdgroup decodes STEPS runs a lane from one row. Without GATHER, `ids` is not read.
template <typename Format,
          typename T,
          bool WIDE,
          bool GATHER,
          typename Id,
          uint SIMDGROUPS,
          uint STEPS>
kernel void dequantize(const device uchar* weight [[buffer(0)]],
                       const device Id* ids [[buffer(1)]],
                       device T* out [[buffer(2)]],
                       constant DequantizeParams& params [[buffer(3)]],
                       uint tile [[threadgroup_position_in_grid]],
                       uint simdgroup [[simdgroup_index_in_threadgroup]],
                       uint lane [[thread_index_in_simdgroup]]) {
  threadgroup uint codebook[Format::Codebook::WORDS + 1];
  stage_codebook<typename Format::Codebook, SIMDGROUPS * LANES>(codebook, simdgroup * LANES + lane);

  const uint width = uint(params.width);
  const uint runs = divide_up(width, RUN_VALUES);
  const uint row_tiles = divide_up(runs, STEPS * LANES);
  const long out_row = long(tile / row_tiles) * SIMDGROUPS + simdgroup;
  if (out_row >= params.out_rows) return;

  // A kernel cannot raise, and must not follow a bad id: its row becomes NaN.
  const long id = GATHER ? long(ids[out_row]) : out_row;
  const bool known = id >= 0 && id < params.table_rows;
  const PackedRow<WIDE> row = {weight + (known ? id : 0) * params.weight_stride, width, codebook};

  UNROLL for (uint step = 0; step < STEPS; ++step) {
    const uint run = (tile % row_tiles * STEPS + step) * LANES + lane;
    if (run >= runs) return;
    float values[RUN_VALUES];
    if (known) {
      Format::decode(row, run / GROUP_RUNS, run % GROUP_RUNS, values);
    } else {
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { values[i] = as_type<float>(0x7FC00000u); }
    }
    write_run<WIDE>(out + out_row * params.width, run * RUN_VALUES, width, values);
  }
}
