// An encoder is a struct that derives from Format and has
//
//   void encode(Run block, Writer& out) const
//
// One that needs a codebook also has kCodebookSize, and is constructed from that many int8 values.
#pragma once

#include "../block_writer.h"
#include "../run.h"

namespace metalq::encoders {

template <int kBlockValues, int kBlockBytes>
struct Format {
  static constexpr int kValues = kBlockValues, kBytes = kBlockBytes, kCodebookSize = 0;
  using Writer = BlockWriter<kBytes>;
};

}  // namespace metalq::encoders
