// Holds a panel of bfloat16 weights in 12 bits each, without loss. Decoding is bound by memory,
// so a quarter fewer bytes is a quarter less time.
//
// Nearly all of an output's weights lie within 16 powers of two of its largest. They keep their
// sign and mantissa, and four bits of exponent above a floor. A panel is cut into quads of four
// inputs. The fourth input's bits go where the other three have shed theirs, and the odd quad
// with a weight below its floor stays plain.
//
//   floors (a vector) | a bit for each quad, set if it is plain | the quads (3 or 4 vectors each)
#pragma once

#include "numerics.h"

namespace STANCHION_ISA {

// With narrower vectors a core cannot outrun its memory by much, and expanding costs what it saves.
constexpr bool kSqueezingPays = kLanes >= 16;

// One vector for each of four inputs. A lane holds the weights of two outputs.
struct Quad {
  static constexpr int kInputs = 4;
  Words inputs[kInputs];
};

// The bits of a lane that are kept. Each of the other inputs carries a third of the fourth's,
// which rotations by 4, 8 and 12 bring back into place.
constexpr uint32_t kKeptBits = 0x87ff87ff;
constexpr uint32_t kThirds[3] = {0x07800780, 0x00780078, 0x80078007};

constexpr size_t squeezed_header_bytes(int inputs) {
  return sizeof(Words) + round_up(ceil_div(inputs / Quad::kInputs, 8), sizeof(Words));
}

class SqueezedReader {
 public:
  STANCHION_INLINE SqueezedReader(const uint8_t* panel, int inputs)
      : floors_(load_as<Words>(panel)), is_plain_(panel + sizeof(Words)),
        at_(panel + squeezed_header_bytes(inputs)) {}

  STANCHION_INLINE Quad next() {
    const Words a = take(), b = take(), c = take();
    const size_t index = index_++;
    if (is_plain_[index / 8] >> index % 8 & 1) [[unlikely]] return {a, b, c, take()};
    const Words turned = c >> 12 | c << 20;
    const Words d = (a >> 4 & kThirds[0]) | (b >> 8 & kThirds[1]) | (turned & kThirds[2]);
    return {(a & kKeptBits) + floors_, (b & kKeptBits) + floors_, (c & kKeptBits) + floors_,
            d + floors_};
  }

 private:
  STANCHION_INLINE Words take() { return load_as<Words>(std::exchange(at_, at_ + sizeof(Words))); }

  const Words floors_;
  const uint8_t *is_plain_, *at_;
  size_t index_ = 0;
};

// Returns the bytes written, which may exceed the plain panel's by those of the header.
// `inputs` is a multiple of four.
size_t squeeze_panel(const uint8_t* plain, int inputs, uint8_t* out);

void unsqueeze_panel(const uint8_t* squeezed, int inputs, uint8_t* out);

}  // namespace STANCHION_ISA
