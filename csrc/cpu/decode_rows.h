// Decodes whole rows, in order or by id.
#pragma once

#include <algorithm>

#include "decode_runs.h"
#include "float_io.h"
#include "kernels.h"
#include "parallel.h"

namespace metalq {

// Writes the run of each of the first `lanes` lanes, `lane_stride` values after the one before.
template <class Run>
METALQ_OUTLINE void write_run(
    const Run& run, uint8_t code_shift, int lanes, void* out, FloatType type, int64_t lane_stride) {
  Words words[kRunWords];
  for (int word = 0; word < kRunWords; ++word) words[word] = Words(run.codes[word] - code_shift);
  uint32_t by_lane[kLanes][kRunWords];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int word = 0; word < kRunWords; ++word) by_lane[lane][word] = words[word][lane];
  }
  for (int lane = 0; lane < lanes; ++lane) {
    UNROLL for (int i = 0; i < kRunValues; i += kLanes) {
      const int group = i / Run::kGroupValues;
      const Ints codes = simd::load_signed_bytes(&by_lane[lane][i / 4]);
      Floats values = simd::to_floats(codes) * run.scale[group][lane];
      // Adding an offset of zero would turn -0 into +0.
      if constexpr (Run::kHasOffset) values += run.offset[group][lane];
      store_floats(element(out, type, lane * lane_stride + i), type, values);
    }
  }
}

// Neighbouring blocks of one row stand in for the rows of a panel.
template <class Decoder, bool kHasRowScale = false>
void decode_blocks(const uint8_t* row, int64_t width, void* out, FloatType type) {
  constexpr int kValues = Decoder::kBlockValues, kBytes = Decoder::kBlockBytes;
  const int64_t blocks = width / kValues;
  uint8_t zeros[kLanes * kBytes] = {};
  for (int64_t first = 0; first < blocks; first += kLanes) {
    const int lanes = std::min<int64_t>(kLanes, blocks - first);
    Panel panel{row + first * kBytes, kBytes};
    if (lanes < kLanes) panel = pad_panel(panel, lanes, kBytes, zeros, kBytes);
    typename Decoder::Run runs[kBlockRuns<Decoder>];
    decode_runs<Decoder>(panel, runs);
    for (int index = 0; index < kBlockRuns<Decoder>; ++index) {
      if constexpr (kHasRowScale) {
        static_assert(!Decoder::Run::kHasOffset);
        for (Floats& scale : runs[index].scale) scale *= simd::load<float>(row + blocks * kBytes);
      }
      void* target = element(out, type, first * kValues + index * kRunValues);
      write_run(runs[index], kCodeShift<Decoder>, lanes, target, type, kValues);
    }
  }
}

template <FloatType kStoredType>
void convert_values(const uint8_t* row, int64_t width, void* out, FloatType type) {
  convert(row, kStoredType, out, type, width);
}

template <auto decode_row>
void dequantize(const DequantizeArgs& args, ThreadPool pool) {
  const PackedMatrix& weight = args.weight;
  const int64_t row_cycles = weight.width / 2;
  parallel_for(pool, args.count, row_cycles, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = args.row_ids ? args.row_ids[i] : i;
      void* out = element(args.out, args.type, i * weight.width);
      decode_row(weight.data + row * weight.row_stride, weight.width, out, args.type);
    }
  });
}

}  // namespace metalq
