// y[entry] = gate(x[entry / x_entries] * weight[expert of entry]^T) + bias[expert of entry], where
// an entry is one of a token's choices of expert, counted from the start of a chunk of tokens.
//
// In a WAVE the weight is a buffer of an arena, and a table gives each expert's slot in it. Only
// the entries of experts that have a slot are written.
#include "gate.h"

struct ExpertParams {
  long entries;
  long first_entry;  // the chunk's, among all the ids
  long experts;
  long outputs;  // an entry's. An expert has this many rows for each part of the gate.
  long width;
  long x_entries;      // how many entries share a row of x
  long x_stride;       // in values
  long x_start;        // the chunk's, in values
  long y_start;        // likewise
  long weight_stride;  // in bytes
  long has_bias;
  long arena_slots;   // for a wave
  long arena_stride;  // from slot to slot, in bytes
};

constant constexpr int NOT_IN_WAVE = -1;

// A kernel cannot raise, and must not follow a bad slot: that expert's entries become NaN.
INLINE bool is_bad_slot(int slot, constant ExpertParams& params) {
  return slot < 0 || long(slot) >= params.arena_slots;
}

INLINE ulong x_offset_of(uint entry, constant ExpertParams& params) {
  return ulong(params.x_start) + entry / uint(params.x_entries) * ulong(params.x_stride);
}

// Kernels number an expert's rows with each output's parts side by side, so that one simdgroup
// holds them. Past the edge the last output is read again, which keeps branches out of the loop.
// `matrix` is the expert, or in a wave its slot.
template <typename Gate, bool WAVE>
INLINE ulong weight_offset_of(uint matrix, uint row, constant ExpertParams& params) {
  const uint output = min(row / Gate::PARTS, uint(params.outputs) - 1);
  const ulong part = (WAVE ? 0 : matrix * Gate::PARTS) + row % Gate::PARTS;
  const ulong start = WAVE ? matrix * ulong(params.arena_stride) : 0;
  return start + (part * ulong(params.outputs) + output) * ulong(params.weight_stride);
}

INLINE ulong y_offset_of(uint entry, uint output, constant ExpertParams& params) {
  return ulong(params.y_start) + entry * ulong(params.outputs) + output;
}

template <typename T>
INLINE float bias_at(const device T* bias,
                     uint expert,
                     uint output,
                     constant ExpertParams& params) {
  return params.has_bias != 0 ? float(bias[expert * ulong(params.outputs) + output]) : 0.0f;
}
