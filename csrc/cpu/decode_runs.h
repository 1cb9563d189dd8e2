// Runs a decoder into memory, where code that is shared between formats takes over.
#pragma once

#include "decoder.h"
#include "parallel.h"

namespace metalq {

template <class Decoder>
constexpr int kBlockRuns = Decoder::kBlockValues / kRunValues;

// What is added to the codes, where the dot product reads them as unsigned.
template <class Decoder>
constexpr uint8_t kCodeShift = simd::kUnsignedCodes ? -Decoder::kMinCode : 0;

// Calls take(run) on each run of a block in turn, with its codes shifted.
template <class Decoder, class Take>
METALQ_INLINE void decode_block(Panel panel, Prefetcher& prefetcher, Take take) {
  const Decoder block(panel);
  UNROLL for (int index = 0; index < kBlockRuns<Decoder>; ++index) {
    prefetcher.advance<divide_up(Decoder::kBlockBytes, kBlockRuns<Decoder>)>();
    typename Decoder::Run run = block.run(index);
    UNROLL for (int word = 0; word < kRunWords; ++word)
      run.codes[word] += kCodeShift<Decoder>;
    take(run);
  }
}

template <class Decoder>
METALQ_OUTLINE void decode_runs(Panel panel,
                                int blocks,
                                Prefetcher& __restrict prefetcher,
                                typename Decoder::Run* __restrict runs) {
  using Run = typename Decoder::Run;
  for (; blocks > 0; --blocks, panel = panel.from(Decoder::kBlockBytes)) {
    decode_block<Decoder>(panel, prefetcher,
                          [&](const Run& run) METALQ_INLINE_LAMBDA { copy_run(run, *runs++); });
  }
}

}  // namespace metalq
