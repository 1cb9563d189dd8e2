// tiled.h on matmul2d: weights are decoded into threadgroup memory, and both operands are tensors.
#include "metal4/tensor_tile.h"
#include "staging.h"

struct StagedTensors {};

// One step's activations as a tensor. Gathered, ragged or converted ones pass through `tile`.
template <typename Shape, bool IN_PLACE>
struct TokenTensor {
  using Element = typename Shape::Element;
  using Staged = StagedRows<Element, GROUP_VALUES>;
  using Type = tensor<threadgroup Element, dextents<int32_t, 2>, tensor_inline>;

  INLINE static Type rows_of(threadgroup uint4* tile, uint first, uint count) {
    return Type(reinterpret_cast<threadgroup Element*>(tile + first * Staged::ROW_WORDS),
                dextents<int32_t, 2>(int(GROUP_VALUES), int(count)),
                array<int, 2>{1, int(Staged::STRIDE)});
  }

  template <typename Places>
  INLINE static Type at(const thread Places&, threadgroup uint4* tile, uint first, uint) {
    return rows_of(tile, first, Shape::SIMD_TOKENS);
  }
};

template <typename Shape>
struct TokenTensor<Shape, true> {
  using Element = typename Shape::Element;
  using Type = tensor<device Element, dextents<int32_t, 2>, tensor_inline>;

  // A tensor's elements may not be const. Its extent stops the read at the last token.
  template <typename Places>
  INLINE static Type at(const thread Places& places, threadgroup uint4*, uint first, uint group) {
    const uint count = min(places.tokens - first, uint(Shape::SIMD_TOKENS));
    return Type(const_cast<device Element*>(Places::token(places, first)) + group * GROUP_VALUES,
                dextents<int32_t, 2>(int(GROUP_VALUES), int(count)),
                array<int, 2>{1, int(Places::stride(places))});
  }
};

template <typename Shape>
struct TiledProduct<StagedTensors, Shape> {
  using Tile = TensorTile<Shape>;
  using Sums = typename Tile::Sums;
  using Weights = WeightStage<Shape>;
  using Tokens = TokenStage<Shape>;
  using Right = TokenTensor<Shape, false>;
  enum : uint {
    WEIGHT_WORDS = Shape::ROWS * Right::Staged::ROW_WORDS,
    OPERAND_WORDS = WEIGHT_WORDS + Shape::TOKENS * Right::Staged::ROW_WORDS,
    STAGING_WORDS = OPERAND_WORDS > uint(Tile::SUM_WORDS) ? OPERAND_WORDS : uint(Tile::SUM_WORDS),
    STRIP_STRIDE = Shape::SIMD_ROWS,
  };

  template <typename Places>
  INLINE static void multiply(thread Sums&,
                              const thread Places& places,
                              Stretch stretch,
                              threadgroup uint4* staging,
                              uint simdgroup,
                              uint lane) {
    constexpr bool IN_PLACE = Places::IS_STRIDED != 0 && Shape::WIDE != 0 &&
                              is_same_v<typename Shape::T, typename Shape::Element>;
    using Left = TokenTensor<Shape, IN_PLACE>;
    const uint thread_index = simdgroup * LANES + lane;
    PackedRow<Shape::WIDE> rows[Weights::PASSES];
    Weights::locate(rows, places, thread_index);
    typename Tokens::Start starts[Tokens::RUNS];
    Tokens::locate(starts, places, thread_index);
    const uint first_token = Shape::first_token(simdgroup);

    typename Tile::Multiply product;
    auto sums = product.template get_destination_cooperative_tensor<typename Left::Type,
                                                                    typename Right::Type, float>();
    Tile::clear(sums);
    for (uint group = stretch.first_group; group < stretch.end_group; ++group) {
      Weights::store(Weights::fetch(rows, group, thread_index), staging, 1, thread_index);
      if (!IN_PLACE) {
        Tokens tokens;
        Tokens::fetch(tokens, starts, Shape::TOKENS, rows[0].width, group, thread_index);
        Tokens::store(tokens, staging + WEIGHT_WORDS, Shape::TOKENS, 1, thread_index);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      if (first_token < places.tokens) {
        auto left = Left::at(places, staging + WEIGHT_WORDS, first_token, group);
        auto right = Right::rows_of(staging, Shape::first_row(simdgroup), Shape::SIMD_ROWS);
        product.run(left, right, sums);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    Tile::store(sums, staging, simdgroup);
  }

  INLINE static const threadgroup float* strip(
      thread Sums&, uint index, threadgroup uint4* staging, uint simdgroup, uint) {
    return Tile::strip(staging, simdgroup, index);
  }
};
