// Runs every operation and format on each usable kernel set, and prints a digest of the bits.
// It needs no Python, so it can be built for another processor and run under an emulator.
#include <algorithm>
#include <cstdio>
#include <string_view>

#include "executor/program.h"

using namespace outrider;

namespace {

constexpr int kWidth = 256, kHeads = 4, kKvHeads = 2, kSize = 64, kQkv = 512;

uint32_t state;
uint32_t draw() { return (state = state * 1664525 + 1013904223) >> 16; }

std::vector<float> numbers(size_t count, float spread) {
  std::vector<float> values(count);
  for (float& value : values) value = (float(draw()) / 32768 - 1) * spread;
  return values;
}

Format named(std::string_view name) {
  int place = 0;
  while (with_block(Format(place), []<class Block>(const Block*) { return Block::kName; }) != name)
    ++place;
  return Format(place);
}

Matrix matrix(Format format, int outputs) {
  const MatrixShape shape(format, outputs, kWidth);
  auto bytes = std::make_shared<std::vector<uint8_t>>(shape.bytes());
  with_block(format, [&]<class Block>(const Block*) {
    if constexpr (requires { &Block::quantize; }) {
      pack(shape, numbers(size_t(outputs) * kWidth, 0.1f).data(), bytes->data());
    } else {
      for (uint8_t& byte : *bytes) byte = uint8_t(draw());
      for (size_t at = 0; at < bytes->size(); at += sizeof(Block)) {
        Block& block = *reinterpret_cast<Block*>(&(*bytes)[at]);
        if constexpr (requires { block.exponents; }) {
          std::fill_n(block.exponents, kTile, 120);
        } else {
          std::fill_n(block.scales, kTile, to_half(6e-5f));
        }
        if constexpr (Block::kMins > 0) std::copy_n(block.scales, kTile, block.min_scales);
        // Two formats' multipliers have only 6 bits.
        if constexpr (std::is_same_v<Block, Q3KBlock>) {
          for (auto& part : block.multipliers) {
            for (auto& half : part) std::fill_n(half, kTile, int(draw() % 64) - 32);
          }
        } else if constexpr (std::is_same_v<Block, Iq4XsBlock>) {
          for (auto& part : block.multipliers) std::fill_n(part, kTile, draw() % 64);
        }
      }
    }
  });
  return {shape, {bytes, bytes->data()}};
}

void print_digest(const Kernels& kernels) {
  state = 1;
  const std::vector<PageShape> shapes{{kFormats, kKvHeads, kSize, 16},
                                      {kFormats, kKvHeads, kSize, 8}};
  const RecurrentShape recurrent(1, kQkv, 4, 2, 4, 64, 64, false);
  Program p(kernels, std::make_shared<Pool>(1), shapes, kHeads, recurrent);
  const int x = p.buffer(kWidth), y = p.buffer(kWidth), qkv = p.buffer(kQkv), routes = p.buffer(8);
  p.embed(matrix(named("q8"), 64), x);
  for (int layer = 0; layer < kFormats; ++layer) {
    const Format format = Format(layer);
    (p.*(layer % 2 ? &Program::rms_norm : &Program::layer_norm))(x, numbers(kWidth, 2), 1e-5f, y);
    p.multiply(y, {matrix(format, kQkv - 40), matrix(named("q8"), 40)}, qkv, false);
    p.rms_norm_heads(qkv, kSize, numbers(kHeads * kSize, 2), 1e-5f);
    const AttentionRule rule{{1, 0.1, 0.01}, 1.1f, 0.2f, layer % 3 * 9, layer % 2 * 3.0f, 0.1f, 99,
                             true,           0};
    p.attend(qkv, layer, rule, y, layer % 5 == 4, numbers(layer % 2 * kHeads, 1));
    p.multiply(y, {matrix(format, kWidth)}, x, true);
    (p.*(layer % 2 ? &Program::swiglu : &Program::geglu))(qkv, y);
    p.gelu(y);
    p.add(y, x);
  }
  p.rms_norm(x, numbers(kWidth, 2), 1e-5f, y);
  const Expert expert{{matrix(named("q4"), 2 * kWidth)}, {matrix(named("q4"), kWidth)}, {}, {}, 1};
  const std::vector<Expert> experts(8, expert);
  p.multiply(y, {matrix(named("bf16"), 8)}, routes, false);
  p.mix(y, routes, {experts, {2, true, false, {}}, {false, 0, 0}}, x, true);
  p.mix(y, routes, {experts, {1, false, true, {}}, {false, 1.7f, 0.5f}}, x, true);
  const int convolved = p.buffer(kQkv);
  p.convolve(qkv, 0, numbers(4 * kQkv, 1), convolved);
  p.silu(convolved);
  p.rms_norm_heads(convolved, 64, numbers(4 * 64, 0.1f), 1e-5f);
  p.delta_rule(convolved, routes, 0, {numbers(4, 1), numbers(4, 1)}, y);
  p.times_sigmoid(routes, y);
  p.add(y, x);

  uint64_t hash = 0;
  double size = 0;
  std::vector<PageTable> tables(2);
  for (int t : {0, 1}) {
    while (tables[t].size() < 11) tables[t].push_back(std::make_shared<Page>(shapes[t]));
  }
  const auto running = std::make_shared<RecurrentState>(recurrent);
  Pool pool(1);
  int committed = 0;
  for (const int rows : {32, 1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 45}) {
    Segment segment{{tables.begin(), tables.end()}, committed, {}, {}, {}, rows, running, 0};
    for (int node = 0; node < rows; ++node) {
      segment.parents.push_back(int(draw() % (node + 1)) - 1);
      segment.nodes.push_back(node);
      segment.tokens.push_back(draw() % 64);
    }
    const std::vector<Output> outputs = p.run({segment}, {0}, {}, {{0, x}});
    for (float value : std::span(outputs[0].values->data(), outputs[0].values->size())) {
      size += value * value;
      hash = hash * 1099511628211 ^ std::bit_cast<uint32_t>(value);
    }
    if (committed == 0) {  // copies of the first page bring the context near a second span
      for (; committed < 6 * kPageSlots; committed += kPageSlots) {
        for (PageTable& pages : tables) pages[committed / kPageSlots + 1]->copy_from(*pages[0]);
      }
    }
    running->commit({0}, kernels, pool);
    committed += rows;
  }
  std::printf("digest %s %llx size %g\n", kernels.name, (unsigned long long)hash, size);
  std::fflush(stdout);
}

}  // namespace

int main() {
  for (const Kernels& set : usable_kernels()) {
    print_digest(set);
#ifdef EMULATED  // then two sets need no more of the processor than the ones that they extend
    Kernels emulated = set;
    if (set.name == std::string_view("avx2")) {
      emulated = kAvxVnniKernels;
      emulated.name = "emulated_avxvnni";
      print_digest(emulated);
    } else if (set.name == std::string_view("avx512")) {
      emulated.name = "emulated_amx";
      emulated.multiply = multiply_with_amx;
      print_digest(emulated);
    }
#endif
  }
}
