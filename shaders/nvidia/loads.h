// portable/loads.h for NVIDIA GPUs, where a mat-vec is limited by its count of loads.
#include "common.h"

// Five loads instead of eight: three aligned halfwords, and the two bytes that those leave out.
inline uint2 unaligned_words(const uchar* bytes) {
  const uint odd = uint(reinterpret_cast<ulong>(bytes)) & 1;
  const ushort* halfwords = reinterpret_cast<const ushort*>(bytes + odd);
  const uint low = halfwords[0] | uint(halfwords[1]) << 16;
  const uint high = halfwords[2];
  const uint loose = bytes[odd ? 0 : 6];
  const uint last = uint(bytes[7]) << 24;
  return uint2(odd ? low << 8 | loose : low,
               odd ? low >> 24 | high << 8 | last : high | loose << 16 | last);
}

// Three loads instead of four: the two aligned words in which the bytes start, and their end.
template <bool IS_INNER>
inline uint2 even_words(const uchar* bytes, uint skip) {
  const uint lead = uint(reinterpret_cast<ulong>(bytes)) & 2;
  const uint* words = reinterpret_cast<const uint*>(bytes - lead) + skip;
  const uint last = IS_INNER ? words[2] : reinterpret_cast<const ushort*>(bytes)[2 * skip + 3];
  return uint2(__funnelshift_r(words[0], words[1], 8 * lead),
               __funnelshift_r(words[1], last, 8 * lead));
}
