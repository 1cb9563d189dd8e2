// The library's one entry point. Python calls it through ctypes, which spares torch's C++ headers.
#include <array>
#include <string_view>

#include "generated/encoders.h"
#include "panel.h"

// Last, because simd.h must be the first to include the intrinsics, whose warnings it quiets.
#include <torch/csrc/stable/c/shim.h>

namespace metalq::encoders {
namespace {

constexpr int64_t kValuesWorthAThread = 8192;

struct Request {
  Matrix matrix;
  const int8_t* codebook;
  int64_t codebook_size;
  uint8_t* packed;
  int64_t packed_size;
  // For error feedback, or null. The matrix is then a span, stored column by column.
  const float* shares;
  const int32_t* places;
  float* decoded;
};

template <class Encoder>
struct Job {
  const Request& request;
  int64_t blocks;
  Encoder encoder;

  static void encode_panels(int64_t begin, int64_t end, void* context) {
    const auto& [request, blocks, encoder] = *static_cast<const Job*>(context);
    for (int64_t first = begin * kLanes; first < end * kLanes; first += kLanes) {
      const int lanes = std::min<int64_t>(kLanes, blocks - first);
      const Panel<Encoder::kValues> panel(request.matrix, first, lanes);
      typename Encoder::Writer out;
      encoder.encode(panel.run(), out);
      out.store(request.packed + first * Encoder::kBytes, lanes);
    }
  }

  // Here the lanes are rows, since each block waits for the errors of those before it.
  static void feed_back(int64_t begin, int64_t end, void* context) {
    constexpr int kValues = Encoder::kValues;
    const auto& [request, blocks, encoder] = *static_cast<const Job*>(context);
    const auto [values, rows, width, importance] = request.matrix;
    const int64_t row_bytes = width / kValues * Encoder::kBytes;
    Floats weights[kMostColumns];
    for (int i = 0; i < width; ++i) weights[i] = splat(importance[i]);
    for (int i = 0; i < width; i += kValues) normalise_importance<kValues>(weights + i);

    for (int64_t first = begin * kLanes; first < end * kLanes; first += kLanes) {
      const int lanes = std::min<int64_t>(kLanes, rows - first);
      Feedback span = {int(width), request.shares, request.places, {}};
      for (int i = 0; i < width; ++i) {
        std::memcpy(span.values + i, values + i * rows + first, lanes * sizeof(float));
      }
      const Run whole = {span.values, weights, span.size, &span};
      for (int b = 0; b < width / kValues; ++b) {
        typename Encoder::Writer out;
        encoder.encode(whole.part(b, kValues), out);
        out.store(request.packed + first * row_bytes + b * Encoder::kBytes, lanes, row_bytes);
      }
      for (int i = 0; i < width; ++i) {
        std::memcpy(request.decoded + i * rows + first, span.values + i, lanes * sizeof(float));
      }
    }
  }
};

template <class Encoder>
Encoder make_encoder([[maybe_unused]] const int8_t* codebook) {
  if constexpr (Encoder::kCodebookSize > 0) {
    return Encoder(codebook);
  } else {
    return Encoder();
  }
}

template <class Encoder>
bool encode(const Request& request) {
  const Matrix& matrix = request.matrix;
  const int64_t blocks = matrix.rows * matrix.width / Encoder::kValues;
  if (matrix.width % Encoder::kValues != 0 || request.packed_size != blocks * Encoder::kBytes ||
      request.codebook_size != Encoder::kCodebookSize ||
      (request.shares && matrix.width > kMostColumns)) {
    return false;
  }
  Job<Encoder> job = {request, blocks, make_encoder<Encoder>(request.codebook)};
  const int64_t lanes = request.shares ? matrix.rows : blocks;
  const int64_t lane_values = request.shares ? matrix.width : Encoder::kValues;
  const auto work = request.shares ? Job<Encoder>::feed_back : Job<Encoder>::encode_panels;
  const int64_t grain = kValuesWorthAThread / (kLanes * lane_values);
  return torch_parallel_for(0, (lanes + kLanes - 1) / kLanes, grain, work, &job) ==
         AOTI_TORCH_SUCCESS;
}

struct NamedEncoder {
  std::string_view name;
  bool (*encode)(const Request&);
};

template <class... Encoders>
constexpr auto named() {
  return std::array{NamedEncoder{Encoders::kName, encode<Encoders>}...};
}

constexpr auto kEncoders = named<METALQ_ENCODERS>();

}  // namespace

// Packs contiguous float32 rows. False if the format is unknown, or a size is not the format's.
// With `shares` and `places` (see feedback.h), `values` and `decoded` are [width, rows].
extern "C" __attribute__((visibility("default"))) bool metalq_encode(const char* format,
                                                                     const float* values,
                                                                     int64_t rows,
                                                                     int64_t width,
                                                                     const float* importance,
                                                                     const int8_t* codebook,
                                                                     int64_t codebook_size,
                                                                     uint8_t* packed,
                                                                     int64_t packed_size,
                                                                     const float* shares,
                                                                     const int32_t* places,
                                                                     float* decoded) {
  const Request request = {{values, rows, width, importance},
                           codebook,
                           codebook_size,
                           packed,
                           packed_size,
                           shares,
                           places,
                           decoded};
  for (const auto& encoder : kEncoders) {
    if (encoder.name == format) return encoder.encode(request);
  }
  return false;
}

}  // namespace metalq::encoders
