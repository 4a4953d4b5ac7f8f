// Scalar routines that give the same bits on every machine, which those of libm do not.
#pragma once

#include <cstdint>

namespace outrider {

using Half = uint16_t;  // the bits of an IEEE binary16 number

float from_half(Half half);
Half to_half(float value);  // rounds to nearest, ties to even

double logarithm(double x);    // x must be positive and normal
double exponential(double x);  // x is first brought within -700 and 700

struct Rotation {
  float cos, sin;
};
Rotation rotation(double angle);  // angle in [0, 2^40)

}  // namespace outrider
