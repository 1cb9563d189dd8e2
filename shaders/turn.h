// A token's heads on their way into attention: where they lie, their norm and their rotation.
#include "float_attention_params.h"

INLINE ulong offset_of_head(constant HeadStrides& strides, uint sequence, uint head) {
  return sequence * ulong(uint(strides.sequence)) + head * ulong(uint(strides.head));
}

INLINE ulong offset_of_token(constant HeadStrides& strides, uint sequence, uint head, uint token) {
  return offset_of_head(strides, sequence, head) + token * ulong(uint(strides.token));
}

// What makes one value of a head, normalised and rotated, but for the norm's scale.
struct Turn {
  uint column;
  uint partner;
  float own_factor;
  float partner_factor;
};

// Each load is made whether or not it is wanted, so that no branch keeps it waiting for another.
template <typename T>
INLINE Turn turn_of(uint column, const device T* cosines, const device T* sines, uint turned) {
  const bool is_turned = column < turned;
  const bool is_low = column < turned / 2;
  const float cosine = float(cosines[is_turned ? column : 0]);
  const float sine = float(sines[is_turned ? column : 0]);
  const uint partner = is_low ? column + turned / 2 : column - turned / 2;
  return {column, partner, is_turned ? cosine : 1.0f, is_turned ? (is_low ? -sine : sine) : 0.0f};
}

template <typename T>
INLINE Turn weighed(Turn turn, const device T* norm, bool has_norm, bool one_plus) {
  const float own = float(norm[turn.column]) + (one_plus ? 1.0f : 0.0f);
  const float partner = float(norm[turn.partner]) + (one_plus ? 1.0f : 0.0f);
  turn.own_factor *= has_norm ? own : 1.0f;
  turn.partner_factor *= has_norm ? partner : 1.0f;
  return turn;
}
