// A causal convolution of each channel by itself. A thread takes TOKENS tokens of one channel.
// Only the thread with the first tokens needs the state, so that one may also replace it.
#include "counted.h"
#include "gate.h"

struct ShortConvParams {
  long tokens;
  long channels;
  long sequence_stride;  // of x, in values
  long token_stride;
  long has_bias;
  long silu;
  long has_count;
};

// The state's TAPS inputs come before the tokens'.
template <uint TAPS, typename T>
INLINE T input_at(uint position, const device T* past, const device T* x, ulong stride) {
  const device T* address = position < TAPS ? past + position : x + (position - TAPS) * stride;
  return *address;
}

template <typename T, uint TAPS, uint TOKENS, uint THREADS>
kernel void short_conv(const device T* x [[buffer(0)]],
                       device T* state [[buffer(1)]],
                       const device T* weight [[buffer(2)]],
                       const device T* bias [[buffer(3)]],
                       const device long* count [[buffer(4)]],
                       device T* y [[buffer(5)]],
                       constant ShortConvParams& params [[buffer(6)]],
                       uint tile [[threadgroup_position_in_grid]],
                       uint simdgroup [[simdgroup_index_in_threadgroup]],
                       uint lane [[thread_index_in_simdgroup]]) {
  const uint tokens = uint(params.tokens);
  const uint channels = uint(params.channels);
  const uint channel_tiles = divide_up(channels, THREADS);
  const uint token_tiles = TOKENS == 1 ? 1 : divide_up(tokens, TOKENS);
  const uint channel = tile % channel_tiles * THREADS + simdgroup * LANES + lane;
  const uint first = tile / channel_tiles % token_tiles * TOKENS;
  const ulong sequence = tile / channel_tiles / token_tiles;
  if (channel >= channels) return;
  const ulong stride = ulong(params.token_stride);
  const device T* column = x + sequence * ulong(params.sequence_stride) + channel;
  device T* past = state + (sequence * channels + channel) * TAPS;

  float window[TAPS - 1 + TOKENS], taps[TAPS];
  T latest[TAPS];
  UNROLL for (uint i = 0; i < TAPS - 1 + TOKENS; ++i) {
    window[i] =
        float(input_at<TAPS, T>(min(first + 1 + i, TAPS - 1 + tokens), past, column, stride));
  }
  UNROLL for (uint i = 0; i < TAPS; ++i) { taps[i] = float(weight[ulong(channel) * TAPS + i]); }
  const float given_bias = float(bias[params.has_bias != 0 ? channel : 0]);
  const Counted counted = counted_of(count, params.has_count, tokens);
  if (first == 0) {
    UNROLL for (uint i = 0; i < TAPS; ++i) {
      latest[i] = input_at<TAPS, T>(counted.tokens + i, past, column, stride);
    }
    UNROLL for (uint i = 0; i < TAPS; ++i) { past[i] = latest[i]; }
  }

  UNROLL for (uint t = 0; t < TOKENS; ++t) {
    float sum = params.has_bias != 0 ? given_bias : 0.0f;
    UNROLL for (uint i = 0; i < TAPS; ++i) { sum = fma(taps[i], window[t + i], sum); }
    if (params.silu != 0) sum *= logistic(sum);
    if (first + t < tokens) {
      y[(sequence * tokens + first + t) * channels + channel] =
          static_cast<T>(counted.fits ? sum : NAN);
    }
  }
}
