// An encoder is the struct NAME in any file of this folder. It derives from Format<NAME_Block>,
// whose sizes the build writes from the format's row in _formats/table.py, and has
//
//   void encode(Run block, Writer& out) const
//
// One that needs a codebook also has kCodebookSize, and is constructed from that many int8 values.
#pragma once

#include "../block_writer.h"
#include "../run.h"
#include "generated/blocks.h"

namespace metalq::encoders {

template <class Block>
struct Format {
  static constexpr std::string_view kName = Block::kName;
  static constexpr int kValues = Block::kBlockValues, kBytes = Block::kBlockBytes;
  static constexpr int kCodebookSize = 0;
  using Writer = BlockWriter<kBytes>;
};

}  // namespace metalq::encoders
