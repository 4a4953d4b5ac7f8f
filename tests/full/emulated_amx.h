// AMX's instructions in plain C++, after Intel's manual, so that our kernel can run without them.
// It is included before csrc/kernels/amx.cpp. Shapes that the processor would fault on abort.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulated {

struct Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

static thread_local Config config;
static thread_local int8_t tiles[8][16][64];

static void zero(int tile) {
  if (config.palette != 1 || config.rows[tile] > 16 || config.row_bytes[tile] > 64) std::abort();
  std::memset(tiles[tile], 0, sizeof tiles[tile]);
}

static void load(int tile, const void* from, size_t stride) {
  zero(tile);
  for (int row = 0; row < config.rows[tile]; ++row) {
    std::memcpy(tiles[tile][row], static_cast<const char*>(from) + row * stride,
                config.row_bytes[tile]);
  }
}

static void store(int tile, void* to, size_t stride) {
  for (int row = 0; row < config.rows[tile]; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, tiles[tile][row], config.row_bytes[tile]);
  }
}

static void multiply(int sums, int a, int b) {
  if (config.rows[sums] != config.rows[a] || config.row_bytes[a] != 4 * config.rows[b] ||
      config.row_bytes[sums] != config.row_bytes[b]) {
    std::abort();
  }
  for (int row = 0; row < config.rows[sums]; ++row) {
    for (int column = 0; column < config.row_bytes[sums]; column += 4) {
      int32_t sum;
      std::memcpy(&sum, &tiles[sums][row][column], 4);
      for (int i = 0; i < config.row_bytes[a]; ++i) {
        sum += tiles[a][row][i] * tiles[b][i / 4][column + i % 4];
      }
      std::memcpy(&tiles[sums][row][column], &sum, 4);
    }
  }
}

}  // namespace emulated

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbssd
#define _tile_zero emulated::zero
#define _tile_loadd emulated::load
#define _tile_stored emulated::store
#define _tile_dpbssd emulated::multiply
#define _tile_loadconfig(from) std::memcpy(&emulated::config, from, sizeof emulated::config)
#define _tile_release() void(emulated::config = {})
