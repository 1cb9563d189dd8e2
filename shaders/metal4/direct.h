// tiled.h on matmul2d with no staging and no barrier in the loop: each lane decodes weights, and
// reads activations, straight into the elements that it holds of the two cooperative inputs.
#include "metal4/tensor_tile.h"

struct DirectTensors {};

// Each gives the four values from k = 4 * quad of one row of an input.
template <typename Shape>
struct WeightQuads {
  template <typename Places>
  INLINE static void read(const thread Places& places, uint row, uint quad, thread float* values) {
    Shape::Format::decode_quad(Places::row(places, row), quad, values);
  }
};

template <typename Shape>
struct TokenQuads {
  template <typename Places>
  INLINE static void read(const thread Places& places,
                          uint token,
                          uint quad,
                          thread float* values) {
    read_quad<Shape::WIDE>(Places::token(places, token), quad, Places::row(places, 0).width,
                           values);
  }
};

// Which lane holds what differs by chip, so it is asked. Where a lane's elements lie four in a row
// along K they are made together, and otherwise one by one.
template <typename Quads, typename Element, typename Input, typename Places>
INLINE void fill_input(thread Input& input,
                       const thread Places& places,
                       uint first_row,
                       uint group) {
  UNROLL for (uint16_t first = 0; first < input.get_capacity(); first += 4) {
    bool is_quad = true;
    uint k[4];
    uint row[4];
    UNROLL for (uint16_t j = 0; j < 4; ++j) {
      const auto index = input.get_multidimensional_index(uint16_t(first + j));
      k[j] = group * GROUP_VALUES + uint(index[0]) % GROUP_VALUES;
      row[j] = first_row + uint(index[1]);
      is_quad = is_quad && row[j] == row[0] && k[j] == k[0] / 4 * 4 + j;
    }

    float values[4];
    if (is_quad) {
      Quads::read(places, row[0], k[0] / 4, values);
      UNROLL for (uint16_t j = 0; j < 4; ++j) {
        input[uint16_t(first + j)] = static_cast<Element>(values[j]);
      }
      continue;
    }
    for (uint16_t j = 0; j < 4; ++j) {
      Quads::read(places, row[j], k[j] / 4, values);
      input[uint16_t(first + j)] = static_cast<Element>(values[k[j] % 4]);
    }
  }
}

template <typename Shape>
struct TiledProduct<DirectTensors, Shape> {
  using Element = typename Shape::Element;
  using Tile = TensorTile<Shape>;
  using Sums = typename Tile::Sums;
  enum : uint { STAGING_WORDS = Tile::SUM_WORDS, STRIP_STRIDE = Shape::SIMD_ROWS };

  template <typename Places>
  INLINE static void multiply(thread Sums&,
                              const thread Places& places,
                              Stretch stretch,
                              threadgroup uint4* staging,
                              uint simdgroup,
                              uint) {
    typename Tile::Multiply product;
    auto left = product.template get_left_input_cooperative_tensor<Element, Element, float>();
    auto right = product.template get_right_input_cooperative_tensor<Element, Element, float>();
    auto sums = product.template get_destination_cooperative_tensor<
        remove_addrspace_t<decltype(left)>, remove_addrspace_t<decltype(right)>, float>();
    Tile::clear(sums);
    const uint first_token = Shape::first_token(simdgroup);
    const uint end_group = first_token < places.tokens ? stretch.end_group : 0;
    for (uint group = stretch.first_group; group < end_group; ++group) {
      fill_input<TokenQuads<Shape>, Element>(left, places, first_token, group);
      fill_input<WeightQuads<Shape>, Element>(right, places, Shape::first_row(simdgroup), group);
      product.run(left, right, sums);
    }
    Tile::store(sums, staging, simdgroup);
  }

  INLINE static const threadgroup float* strip(
      thread Sums&, uint index, threadgroup uint4* staging, uint simdgroup, uint) {
    return Tile::strip(staging, simdgroup, index);
  }
};
