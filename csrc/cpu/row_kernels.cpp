// The kernels that have no weights to decode: each turns a row of x into a row of the result.
#include "float_io.h"
#include "kernels.h"
#include "norm.h"
#include "parallel.h"

namespace metalq {
namespace {

void rotate(const RotaryArgs& args, const void* x, const void* cos, const void* sin, void* out) {
  const FloatType type = args.type;
  const int64_t half = args.rotated / 2;
  for_each_vector(half, [&](int64_t low, int lanes) {
    const int64_t high = low + half;
    const auto at = [&](const void* row, int64_t i) {
      return load_floats(element(row, type, i), type, lanes);
    };
    const Floats first = at(x, low), second = at(x, high);
    store_floats(element(out, type, low), type, first * at(cos, low) - second * at(sin, low),
                 lanes);
    store_floats(element(out, type, high), type, second * at(cos, high) + first * at(sin, high),
                 lanes);
  });
  std::memcpy(element(out, type, args.rotated), element(x, type, args.rotated),
              (args.width - args.rotated) * size_of(type));
}

}  // namespace

void rms_norm(const RmsNormArgs& args, ThreadPool pool) {
  const FloatType type = args.type;
  if (args.width == 0) return;
  parallel_for(pool, args.x.count(), args.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      normalize(element(args.x.data, type, args.x.offset(row)), type, args.norm,
                element(args.out, type, row * args.width), type, args.width);
    }
  });
}

void rotary(const RotaryArgs& args, ThreadPool pool) {
  const FloatType type = args.type;
  const int64_t heads = args.x.sizes[1], tokens = args.x.sizes[2];
  parallel_for(pool, args.x.count(), args.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t token = row % tokens, head = row / tokens % heads, batch = row / tokens / heads;
      const auto angles = [&](const StridedRows& table) {
        const int64_t own_batch = table.sizes[0] == 1 ? 0 : batch;
        return element(table.data, type, own_batch * table.strides[0] + token * table.strides[1]);
      };
      const int64_t* strides = args.x.strides;
      const int64_t offset = batch * strides[0] + head * strides[1] + token * strides[2];
      rotate(args, element(args.x.data, type, offset), angles(args.cos), angles(args.sin),
             element(args.out, type, row * args.width));
    }
  });
}

}  // namespace metalq
