// What draw_blocks.metal leaves for draw_token.metal: each logit's key, and for each block of
// them its highest key and a summary. Blocks are filled up with the key of -inf.
#include "choosing.h"

// A lane takes a quad of adjacent tokens, and a simdgroup a block.
constant constexpr uint QUAD_TOKENS = 4;

struct DrawParams {
  ChoiceParams choice;
  long coldness;  // 1 / temperature
  long top_k;     // below the vocabulary's size, or 0 for none
  long top_p;
  long depth;  // how far below the highest logit min-p keeps
};

// The token that would win within the block if nothing were filtered, and the block's mass.
struct Summary {
  uint token;
  uint key;
  float noise;
  float mass;  // relative to the block's highest logit
};

INLINE uint4 pack(Summary summary) {
  return uint4(summary.token, summary.key, as_type<uint>(summary.noise),
               as_type<uint>(summary.mass));
}

INLINE Summary unpack(uint4 words) {
  return {words[0], words[1], as_type<float>(uint(words[2])), as_type<float>(uint(words[3]))};
}

// A weight is a probability relative to that of the logit `top`. A sum of weights is a mass.
struct Scale {
  float top;
  float coldness;
};

INLINE float weight_of(uint key, Scale scale) {
  return exp((value_of(key) - scale.top) * scale.coldness);
}

// The fastest token wins. The limit keeps a weight of zero from winning on a noise of zero.
INLINE uint speed_of(float weight, float noise) {
  return key_of(weight / max(noise, 1e-30f));
}
