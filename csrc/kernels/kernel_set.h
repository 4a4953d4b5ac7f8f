// A kernel set, put together from the vectors that one instruction set defines.
#pragma once

#include "kernels/attention.h"
#include "kernels/multiply.h"
#include "kernels/quantize.h"
#include "kernels/recurrence.h"
#include "kernels/softmax.h"

namespace outrider {

// `V` is a vector of 8 floats. The portable set brings its own three products.
template <class V, class Isa>
constexpr Kernels kernels_without_products(const char* name) {
  using Widest = typename V::Widest;
  return {
      .name = name,
      .quantize = quantize<V, Isa>,
      .multiply = nullptr,
      .multiply_in_registers = nullptr,
      .rotate = rotate<V>,
      .round_head = round_head<V>,
      .round_head_to_bytes = round_head_to_bytes<V>,
      .score_keys = nullptr,
      .weigh = weigh<Widest>,
      .add_values = nullptr,
      .merge = merge<V>,
      .convolve = convolve<V>,
      .delta_step = delta_step<Widest>,
      .delta_replay = delta_replay<Widest>,
      .rms_norm = rms_norm<V>,
      .layer_norm = layer_norm<V>,
      .gelu = gelu<V>,
      .swiglu = swiglu<V>,
      .geglu = geglu<V>,
      .silu = silu<V>,
      .sigmoid = sigmoid<V>,
      .clamped_swiglu = clamped_swiglu<V>,
      .soft_cap = soft_cap<V>,
      .exponentiate = exponentiate<V>,
  };
}

template <class V, class Isa>
constexpr Kernels kernel_set(const char* name) {
  Kernels set = kernels_without_products<V, Isa>(name);
  set.multiply = multiply<Isa>;
  set.multiply_in_registers = multiply_in_registers<Isa>;
  set.score_keys = [](const HeadProduct& p) {
    p.layout.with_number([&]<class Number>() { score_keys<Isa, Number>(p); });
  };
  set.add_values = [](const HeadProduct& p) {
    p.layout.with_number([&]<class Number>() { add_values<Isa, Number>(p); });
  };
  return set;
}

}  // namespace outrider
