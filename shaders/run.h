// A run of eight floats of any width, moved 16 bytes at a time.
#include "common.h"
#include "target/numbers.h"

template <typename T>
struct Run {
  uint4 words[sizeof(T) / 2];
};

INLINE void widen(Run<float> run, thread float* values) {
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
    values[i] = as_type<float>(uint(run.words[i / 4][i % 4]));
  }
}

INLINE void widen(Run<half> run, thread float* values) {
  UNROLL for (uint i = 0; i < 4; ++i) {
    const half2 pair = as_type<half2>(uint(run.words[0][i]));
    values[2 * i] = float(pair.x);
    values[2 * i + 1] = float(pair.y);
  }
}

INLINE void widen(Run<bfloat> run, thread float* values) {
  UNROLL for (uint i = 0; i < 4; ++i) {
    const uint pair = run.words[0][i];
    values[2 * i] = as_type<float>(pair << 16);
    values[2 * i + 1] = as_type<float>(pair & 0xFFFF0000u);
  }
}

template <typename T>
INLINE Run<T> narrow(const thread float* values) {
  Run<T> run;
  run.words[0] = uint4(round_pair<T>(values[0], values[1]), round_pair<T>(values[2], values[3]),
                       round_pair<T>(values[4], values[5]), round_pair<T>(values[6], values[7]));
  return run;
}

template <>
INLINE Run<float> narrow<float>(const thread float* values) {
  Run<float> run;
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
    run.words[i / 4][i % 4] = as_type<uint>(values[i]);
  }
  return run;
}

template <typename To, typename From>
struct RunCast {
  INLINE static Run<To> of(Run<From> run) {
    float values[RUN_VALUES];
    widen(run, values);
    return narrow<To>(values);
  }
};

template <typename T>
struct RunCast<T, T> {
  INLINE static Run<T> of(Run<T> run) { return run; }
};

// The run that starts at row[k]. WIDE promises whole groups in 16-byte aligned rows; without it
// values are read one by one, and those past `width` are zero.
template <bool WIDE, typename T>
INLINE Run<T> read_run(const device T* row, uint k, uint width) {
  if (WIDE) {
    Run<T> run;
    UNROLL for (uint i = 0; i < sizeof(T) / 2; ++i) {
      run.words[i] = reinterpret_cast<const device uint4*>(row + k)[i];
    }
    return run;
  }
  float values[RUN_VALUES];
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
    values[i] = k + i < width ? float(row[k + i]) : 0.0f;
  }
  return narrow<T>(values);
}

// Float runs in threadgroup memory, which take two words each.
INLINE void read_staged(const threadgroup uint4* words, thread float* values) {
  Run<float> run;
  UNROLL for (uint i = 0; i < 2; ++i) { run.words[i] = words[i]; }
  widen(run, values);
}

INLINE void write_staged(threadgroup uint4* words, const thread float* values) {
  const Run<float> run = narrow<float>(values);
  UNROLL for (uint i = 0; i < 2; ++i) { words[i] = run.words[i]; }
}

// The four values from row[4 * quad], on the same terms.
template <bool WIDE, typename T>
INLINE void read_quad(const device T* row, uint quad, uint width, thread float* values) {
  UNROLL for (uint i = 0; i < 4; ++i) {
    const uint k = 4 * quad + i;
    values[i] = WIDE || k < width ? float(row[k]) : 0.0f;
  }
}

template <bool WIDE, typename T>
INLINE void write_run(device T* row, uint k, uint width, const thread float* values) {
  if (WIDE) {
    const Run<T> run = narrow<T>(values);
    UNROLL for (uint i = 0; i < sizeof(T) / 2; ++i) {
      reinterpret_cast<device uint4*>(row + k)[i] = run.words[i];
    }
    return;
  }
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
    if (k + i < width) row[k + i] = static_cast<T>(values[i]);
  }
}
