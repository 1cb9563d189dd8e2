// How the kernels take runs from a decoder.
#pragma once

#include "decoder.h"

namespace metalq {

template <class Decoder>
constexpr int kBlockRuns = Decoder::kBlockValues / kRunValues;

// What is added to the codes, where the dot product reads them as unsigned.
template <class Decoder>
constexpr uint8_t kCodeShift = simd::kUnsignedCodes ? -Decoder::kMinCode : 0;

template <class Decoder>
METALQ_INLINE auto shifted_run(Decoder& block, int index) {
  typename Decoder::Run run = block.run(index);
  UNROLL for (int word = 0; word < kRunWords; ++word)
    run.codes[word] += kCodeShift<Decoder>;
  return run;
}

// Leaves a block's shifted runs in memory, for code that is shared between formats.
template <class Decoder>
METALQ_OUTLINE void decode_runs(Panel panel, typename Decoder::Run* __restrict runs) {
  Decoder block(panel);
  UNROLL for (int index = 0; index < kBlockRuns<Decoder>; ++index) {
    copy_run(shifted_run(block, index), runs[index]);
  }
}

}  // namespace metalq
