// Picks the instruction set that the build names. Beside the types of vectors.h, each one gives:
//
//   kRegisters                   how many vector registers there are
//   load_quad(first, stride)     sixteen bytes for each lane, lane i's from first + i * stride
//   load_signed_bytes(source)    one int8 for each lane
//   load_unsigned_bytes(source)  one uint8 for each lane
//   look_up_floats(table, indices)
//       table[index & 15] for each lane
//   decode_nibbles(table, source, out)
//       the 32 floats that sixteen bytes index, each byte's low nibble first
//   multiply_add(a, b, c)        a * b + c
//   low_halves(words)            the low sixteen bits of each lane
//   from_float16, to_float16     conversions, rounding to nearest even
//   lookup(table, indices)       table[index] for each byte, from a table of sixteen
//   repeat_byte(words, index)    that byte of each lane, in all four of the lane's bytes
//   add_where_set(base, step, bytes, bits)
//       base + step in each byte where `bytes` has the one bit of `bits`, and base elsewhere
//   look_up_pairs<kEntries>(table, pairs, count)
//       replaces both halves of every lane of `count` vectors with table[half]
//   kUnsignedCodes               whether dot reads its codes as unsigned or as signed bytes
//   dot<kLargest, kWords>(start, codes, x)
//       start + the sum of byte b of codes[w] times x[4w + b], exactly, for each lane. No code
//       exceeds kLargest in magnitude and no x is -128. With kShortSighted, it also takes some work
//       to do while it waits for its multiplications.
#pragma once

#if defined(METALQ_ISA_AVX512_VNNI) || defined(METALQ_ISA_AVX512) || defined(METALQ_ISA_AVX2)
#include "x86.h"
#elif defined(METALQ_ISA_NEON_I8MM) || defined(METALQ_ISA_NEON_DOTPROD) || defined(METALQ_ISA_NEON)
#include "neon.h"
#elif defined(METALQ_ISA_GENERIC)
#include "generic.h"
#else
#error "Define one METALQ_ISA_* macro"
#endif
