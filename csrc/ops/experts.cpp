#include "ops/experts.h"

#include <algorithm>

#include "require.h"

namespace outrider {

void Mixture::check(int width) const {
  require(chosen > 0 && size_t(chosen) <= experts.size(), "mix: too few experts");
  for (const Expert& expert : experts) {
    const int inner = expert.down.shape.inputs;
    require(inner % 8 == 0 && expert.down.shape.outputs == width, "mix: widths differ");
    check_stack(expert.gate_and_up, 2 * inner, width);
  }
}

std::vector<std::vector<Mixer::Visit>> Mixer::route(const Mixture& mixture, int rows,
                                                    Rows logits) const {
  const int count = int(mixture.experts.size());
  std::vector<std::vector<Visit>> visits(count);
  std::vector<float> odds(count + 8);
  for (int row = 0; row < rows; ++row) {
    std::copy_n(logits[row], count, odds.begin());
    const float all = kernels_.exponentiate(odds.data(), count, 1).total;
    std::vector<Visit*> own;
    float chosen = 0;
    for (int i = 0; i < mixture.chosen; ++i) {
      const auto best = std::max_element(odds.begin(), odds.begin() + count);
      own.push_back(&visits[best - odds.begin()].emplace_back(Visit{row, *best}));
      chosen += *best;
      *best = -1;
    }
    for (Visit* visit : own) visit->weight /= mixture.normalise ? chosen : all;
  }
  return visits;
}

void Mixer::run(const Mixture& mixture, int rows, Rows in, Rows router_logits, Rows out) {
  const std::vector<std::vector<Visit>> routes = route(mixture, rows, router_logits);
  for (size_t number = 0; number < routes.size(); ++number) {
    const std::vector<Visit>& visits = routes[number];
    const Expert& expert = mixture.experts[number];
    const int count = int(visits.size()), inner = expert.down.shape.inputs;
    if (count == 0) continue;

    const size_t wide = padded_width(2 * inner), narrow = padded_width(inner);
    scratch_.assign(count * (in.stride + wide + narrow), 0);
    const Rows x{scratch_.data(), in.stride}, both{x[count], wide}, gated{both[count], narrow};
    for (int i = 0; i < count; ++i) std::copy_n(in[visits[i].row], in.stride, x[i]);
    queue_.clear();  // of what a pass that failed has left
    multiplier_.run(queue_, count, x, expert.gate_and_up, both, false);
    queue_.add({inner, true, [&](int i, int first, int end) {
                  kernels_.swiglu(both[i] + first, both[i] + inner + first, end - first,
                                  gated[i] + first);
                }});
    multiplier_.run(queue_, count, gated, {expert.down}, x, false);
    for (int i = 0; i < count; ++i) {
      float* y = out[visits[i].row];
      for (int j = 0; j < expert.down.shape.outputs; ++j) y[j] += visits[i].weight * x[i][j];
    }
  }
}

}  // namespace outrider
