// Hopper's matrix instructions, which four neighbouring simdgroups issue together and which run
// behind the code that follows them. The left operand is in registers, and the right one in
// threadgroup memory as blocks: 8 tokens x 8 values, in 128 contiguous bytes.
#include "common.h"

constant constexpr uint BLOCK_WORDS = 8;
// Four blocks along K. Those of the next eight tokens follow.
constant constexpr uint QUARTET_WORDS = 4 * BLOCK_WORDS;

// Part i of lanes 4 * n to 4 * n + 3 makes a token's row of a block, and lane 8 * i + n says where.
inline void store_blocks(uint4* row, uint4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   uint(__cvta_generic_to_shared(row))),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// The tensor cores read threadgroup memory by a path of their own.
inline void show_stores_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

inline void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;");
}

inline void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;");
}

// Waits for all but the last PENDING batches.
template <uint PENDING>
inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING));
}

// A right operand's address, and above it the way to its next block along K, both in words.
inline uint right_operand(const uint4* first_block) {
  return (uint(__cvta_generic_to_shared(first_block)) >> 4 & 0x3FFFu) | BLOCK_WORDS << 16;
}

template <typename T, uint TOKENS>
inline void issue_product(float* sums, const uint* left, uint right) {
  static_assert(128 % TOKENS == 0 && TOKENS >= 16, "the sizes spelt out below");
  const ulong descriptor = right | ulong(QUARTET_WORDS) << 32;
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FIRST_16 FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 \
  FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_64                                                                     \
  FIRST_32                                                                           \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(type, tokens, outputs, inputs, ...)                                                \
  if constexpr (TOKENS == tokens)                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32." type "." type " {" outputs \
               "}, " inputs ", 1, 1, 1, 0;"                                                      \
               : __VA_ARGS__                                                                     \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(descriptor))
#define EACH_SIZE(type)                                               \
  WGMMA(type, 16, FIRST_8, "{%8, %9, %10, %11}, %12", SUMS_8(0));     \
  WGMMA(type, 32, FIRST_16, "{%16, %17, %18, %19}, %20", SUMS_16(0)); \
  WGMMA(type, 64, FIRST_32, "{%32, %33, %34, %35}, %36", SUMS_32(0)); \
  WGMMA(type, 128, FIRST_64, "{%64, %65, %66, %67}, %68", SUMS_32(0), SUMS_32(32))
  if constexpr (is_same_v<T, half>) {
    EACH_SIZE("f16");
  } else {
    EACH_SIZE("bf16");
  }
#undef EACH_SIZE
#undef WGMMA
#undef FIRST_64
#undef FIRST_32
#undef FIRST_16
#undef FIRST_8
#undef SUMS_32
#undef SUMS_16
#undef SUMS_8
#undef SUMS_4
}

// Adds 16 values of K, in the fewest instructions.
template <typename T, uint TOKENS>
inline void multiply_async(float* sums, const uint* left, uint right) {
  constexpr uint FIRST = TOKENS >= 128 ? 128 : TOKENS >= 64 ? 64 : TOKENS >= 32 ? 32 : 16;
  issue_product<T, FIRST>(sums, left, right);
  if constexpr (TOKENS > FIRST) {
    multiply_async<T, TOKENS - FIRST>(sums + FIRST / 2, left, right + FIRST / 8 * QUARTET_WORDS);
  }
}

// Keeps the compiler from touching sums while a product may be writing them. If it saw any chance
// of that, it would wait after every product.
template <uint COUNT>
inline void settle(float* sums) {
  UNROLL for (uint i = 0; i < COUNT; ++i) { asm volatile("" : "+f"(sums[i])); }
}
