// Assembles the bytes of one block in each lane.
#pragma once

#include "lanes.h"

namespace metalq::encoders {

template <int kBytes>
class BlockWriter {
 public:
  // The low `bits` of `field`, at bit `shift` counted from `byte`. It must not cross a 32-bit word.
  METALQ_INLINE void put(int byte, int shift, int bits, Ints field) {
    const unsigned place = 8 * byte + shift;
    words_[place / 32] |= (Words(field) & ((1u << bits) - 1)) << place % 32;
  }

  METALQ_INLINE void put_half(int byte, Floats value) {
    put(byte, 0, 16, __builtin_convertvector(simd::to_float16(value), Ints));
  }

  // GGML's usual packing: kSpan fields go to the low bits of kSpan bytes, the next kSpan to the
  // bits above, and so on until those bytes are full. Each field is kBits of a code, from `low_bit`
  // up.
  template <int kBits, int kSpan>
  void put_plane(int byte, const Ints* codes, unsigned count, int low_bit = 0, int stride = 1) {
    constexpr unsigned kPerByte = 8 / kBits;
    for (unsigned i = 0; i < count; ++i) {
      const unsigned layer = i / kSpan;
      put(byte + layer / kPerByte * kSpan + i % kSpan, layer % kPerByte * kBits, kBits,
          codes[i * stride] >> low_bit);
    }
  }

  void store(uint8_t* blocks, int lanes, int64_t stride = kBytes) const {
    for (int lane = 0; lane < lanes; ++lane) {
      uint32_t block[kWords];
      for (int i = 0; i < kWords; ++i) block[i] = words_[i][lane];
      std::memcpy(blocks + lane * stride, block, kBytes);
    }
  }

 private:
  static constexpr int kWords = (kBytes + 3) / 4;
  Words words_[kWords] = {};
};

}  // namespace metalq::encoders
