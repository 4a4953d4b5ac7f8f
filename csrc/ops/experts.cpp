#include "ops/experts.h"

#include <algorithm>
#include <cmath>

#include "require.h"

namespace outrider {
namespace {

constexpr int kMostExperts = 1024;

// What an earlier use has left may be anything, so whoever fills a row also clears its padding.
Rows rows_in(std::vector<float>& values, int count, int width) {
  const size_t stride = row_stride(width);
  if (values.size() < count * stride) values.resize(count * stride);
  return {values.data(), stride};
}

void add_bias(const std::vector<float>& bias, int first, int end, float* x) {
  if (bias.empty()) return;
  for (int i = first; i < end; ++i) x[i] += bias[i];
}

}  // namespace

void Mixture::check(int width) const {
  require(routing.chosen > 0 && size_t(routing.chosen) <= experts.size() &&
              experts.size() <= kMostExperts,
          "mix: too few experts, or too many");
  require(!experts[0].down.empty() && inner() % 8 == 0, "mix: widths differ");
  const auto fits = [](const std::vector<float>& values, size_t size) {
    return values.empty() || values.size() == size;
  };
  require(fits(routing.preferences, experts.size()), "mix: widths differ");
  for (const Expert& expert : experts) {
    check_stack(expert.gate_and_up, 2 * inner(), width);
    check_stack(expert.down, width, inner());
    require(fits(expert.gate_and_up_bias, 2 * inner()) && fits(expert.down_bias, width),
            "mix: widths differ");
  }
}

void Mixer::route(const Mixture& mixture, const float* logits, Choice* choices) const {
  const Routing& routing = mixture.routing;
  const int count = int(mixture.experts.size());
  float scores[kMostExperts], preferred[kMostExperts], total = 1;
  if (routing.sigmoid) {
    kernels_.sigmoid(logits, (count + 7) / 8 * 8, scores);
  } else {
    std::copy_n(logits, count, scores);
    total = kernels_.exponentiate(scores, count, 1).total;
  }
  std::copy_n(scores, count, preferred);
  add_bias(routing.preferences, 0, count, preferred);

  if (routing.normalise) total = routing.sigmoid ? 1e-6f : 0;
  for (int i = 0; i < routing.chosen; ++i) {
    const int best = int(std::max_element(preferred, preferred + count) - preferred);
    choices[i] = {best, scores[best], 0};
    total += routing.normalise ? scores[best] : 0;
    preferred[best] = -INFINITY;
  }
  for (Choice& choice : std::span(choices, routing.chosen)) {
    choice.weight = choice.weight / total * mixture.experts[choice.expert].scale;
  }
  std::sort(choices, choices + routing.chosen,
            [](Choice a, Choice b) { return a.expert < b.expert; });
}

void Mixer::sort_by_expert(const Mixture& mixture) {
  int counts[kMostExperts] = {}, next[kMostExperts];
  for (const Choice& choice : choices_) ++counts[choice.expert];
  gate_and_up_groups_.clear();
  down_groups_.clear();
  for (int e = 0, first = 0; e < int(mixture.experts.size()); first += counts[e++]) {
    next[e] = first;
    if (counts[e] == 0) continue;
    gate_and_up_groups_.push_back({&mixture.experts[e].gate_and_up, first, counts[e]});
    down_groups_.push_back({&mixture.experts[e].down, first, counts[e]});
  }
  visits_.resize(choices_.size());
  for (int i = 0; Choice& choice : choices_) {
    choice.visit = next[choice.expert]++;
    visits_[choice.visit] = {i++ / mixture.routing.chosen, choice.expert};
  }
}

void Mixer::activate(const Activation& activation, const float* gate, const float* up, int size,
                     float* out) const {
  if (activation.limit) {
    kernels_.clamped_swiglu(gate, up, size, activation.alpha, activation.limit, out);
  } else {
    (activation.gelu ? kernels_.geglu : kernels_.swiglu)(gate, up, size, out);
  }
}

void Mixer::run(RowQueue& queue, const Mixture& mixture, int rows, Rows in, Rows router_logits,
                Rows out, bool accumulate) {
  const int chosen = mixture.routing.chosen, visits = rows * chosen, inner = mixture.inner();
  const int width = mixture.experts[0].gate_and_up[0].shape.inputs;
  choices_.resize(visits);
  const auto route_row = [&](int row, int, int) {
    route(mixture, router_logits[row], &choices_[row * chosen]);
  };
  queue.add({int(mixture.experts.size()), false, route_row, chosen});
  queue.run(rows);
  sort_by_expert(mixture);

  const Rows x = rows_in(inputs_and_results_, visits, width);
  const Rows both = rows_in(gates_and_ups_, visits, 2 * inner),
             gated = rows_in(gated_, visits, inner);
  queue.add({width, true, [&](int visit, int first, int end) {
               std::copy_n(in[visits_[visit].row] + first, padded_width(end) - first,
                           x[visit] + first);
             }});
  multiplier_.run(queue, visits, x, gate_and_up_groups_, both, false);

  queue.add({inner, true, [&](int visit, int first, int end) {
               const std::vector<float>& bias =
                   mixture.experts[visits_[visit].expert].gate_and_up_bias;
               for (int start : {0, inner}) add_bias(bias, start + first, start + end, both[visit]);
               activate(mixture.activation, both[visit] + first, both[visit] + inner + first,
                        end - first, gated[visit] + first);
               std::fill(gated[visit] + end, gated[visit] + padded_width(end), 0);
             }});
  multiplier_.run(queue, visits, gated, down_groups_, x, false);

  const auto add_results = [&](int row, int first, int end) {
    if (!accumulate) std::fill(out[row] + first, out[row] + end, 0);
    for (const auto [expert, weight, visit] : std::span(&choices_[row * chosen], chosen)) {
      add_bias(mixture.experts[expert].down_bias, first, end, x[visit]);
      for (int i = first; i < end; ++i) out[row][i] += weight * x[visit][i];
    }
  };
  queue.add({width, true, add_results, chosen});
  queue.run(rows);
}

}  // namespace outrider
