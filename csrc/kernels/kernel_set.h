// A kernel set, put together from the vectors that one instruction set defines.
#pragma once

#include "kernels/attention.h"
#include "kernels/multiply.h"

namespace outrider {

template <class V>
constexpr Kernels kernel_set(const char* name, int rows_at_once,
                             decltype(Kernels::quantize) quantize,
                             decltype(Kernels::multiply) multiply) {
  return {
      .name = name,
      .rows_at_once = rows_at_once,
      .quantize = quantize,
      .multiply = multiply,
      .attend = attend<V>,
      .rms_norm = rms_norm<V>,
      .layer_norm = layer_norm<V>,
      .gelu = gelu<V>,
      .swiglu = swiglu<V>,
      .geglu = geglu<V>,
      .soft_cap = soft_cap<V>,
      .to_halves = to_halves<V>,
      .exponentiate = exponentiate<V>,
  };
}

}  // namespace outrider
