#include "scalar.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace outrider {

float from_half(Half half) {
  const uint32_t sign = uint32_t(half & 0x8000) << 16;
  const uint32_t rest = uint32_t(half & 0x7fff) << 13;
  if (rest >= 0x0f800000) return std::bit_cast<float>(sign | 0x7f800000 | rest);  // inf, NaN
  // Multiplying moves the exponent's bias from 15 to 127, and normalises subnormals.
  const float magnitude = std::bit_cast<float>(rest) * 0x1p112f;
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(magnitude));
}

Half to_half(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000;
  const uint32_t rest = bits & 0x7fffffff;
  if (rest > 0x7f800000) return Half(sign | 0x7e00);   // NaN
  if (rest >= 0x47800000) return Half(sign | 0x7c00);  // too large
  if (rest < 0x38800000) {
    // Subnormal halves are multiples of 2^-24, as are floats near 0.5: adding does the rounding.
    return Half(sign | (std::bit_cast<uint32_t>(std::fabs(value) + 0.5f) - 0x3f000000));
  }
  const uint32_t odd = (rest >> 13) & 1;
  return Half(sign | ((rest - 0x38000000 + 0xfff + odd) >> 13));
}

double logarithm(double x) {
  int exponent;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < 0.7071067811865476) {
    mantissa *= 2;
    --exponent;
  }
  // log m = 2 atanh s = 2 (s + s^3/3 + s^5/5 + ...), where |s| < 0.172.
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
#pragma GCC unroll 8
  for (int n = 15; n >= 1; n -= 2) series = series * (s * s) + 1.0 / n;
  return 2 * s * series + exponent * 0.6931471805599453;
}

double exponential(double x) {
  if (std::isnan(x)) return x;
  x = std::clamp(x, -700.0, 700.0);
  // e^x = 2^n e^r, where |r| < 0.347.
  const double n = std::floor(x * 1.4426950408889634 + 0.5), r = x - n * 0.6931471805599453;
  double series = 1;
#pragma GCC unroll 9
  for (int term = 9; term >= 1; --term) series = 1 + series * r * (1.0 / term);
  return series * std::bit_cast<double>(uint64_t(n + 1023) << 52);
}

Rotation rotation(double angle) {
  constexpr double kQuarterTurn = 1.5707963267948966;
  const int64_t quarters = int64_t(angle / kQuarterTurn + 0.5);
  const double x = angle - double(quarters) * kQuarterTurn;
  double c = 1, s = 1;  // Taylor series in nested form, for |x| <= pi / 4
#pragma GCC unroll 6
  for (int n = 12; n >= 2; n -= 2) {
    c = 1 - c * (x * x) * (1.0 / (n * (n - 1)));
    s = 1 - s * (x * x) * (1.0 / (n * (n + 1)));
  }
  s *= x;
  const double cycle[] = {c, -s, -c, s};
  return {float(cycle[quarters & 3]), float(cycle[(quarters + 3) & 3])};
}

}  // namespace outrider
