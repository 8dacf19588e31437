// Products on AMX: of bf16 in a library that is compiled with WARMKILN_TILES, and of int8 in one
// with WARMKILN_INT8_TILES.
//
// Without the compiler's flags for AMX, plain C++ stands in for its instructions. So any
// machine can test all the code around them.
#pragma once

#include <cstring>

#include "elements.h"

#ifdef __AMX_TILE__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

#ifdef WARMKILN_TILES
constexpr bool kOnTiles = true;
static_assert(kNarrow && kLanes == 16);
#else
constexpr bool kOnTiles = false;
#endif
#ifdef WARMKILN_INT8_TILES
constexpr bool kInt8OnTiles = true;
static_assert(kLanes == 16);
#else
constexpr bool kInt8OnTiles = false;
#endif
constexpr int kTile = 16;  // rows, and words in a row

#ifdef __AMX_TILE__

struct alignas(64) TileShapes {
  uint8_t palette = 1, first_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
static_assert(sizeof(TileShapes) == 64);

// Linux kills a process that uses tiles without having asked.
inline bool may_use_tiles() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool granted = !syscall(SYS_arch_prctl, kRequestPermission, kTileData);
  return granted;
}

// GCC 12's intrinsics do not tell the optimiser which memory these read.
inline void claim_tiles() {
  static constexpr TileShapes kShapes{};
  asm volatile("ldtilecfg %0" ::"m"(kShapes));
}
inline void release_tiles() { asm volatile("tilerelease" ::); }
template <int Tile>
ALWAYS_INLINE void clear_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}
template <int Tile>
ALWAYS_INLINE void load_tile(const float* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(4 * stride), "i"(Tile) : "memory");
}
template <int Tile>
ALWAYS_INLINE void store_tile(float* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(4 * stride), "i"(Tile) : "memory");
}
template <bool Int8, int Sum, int Left, int Right>
ALWAYS_INLINE void add_product() {
  if constexpr (Int8)
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sum), "i"(Left), "i"(Right));
  else
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sum), "i"(Left), "i"(Right));
}

#else

thread_local float tile_registers[8][kTile][kTile];

inline bool may_use_tiles() { return true; }
inline void claim_tiles() {}
inline void release_tiles() {}
template <int Tile>
void clear_tile() {
  std::memset(tile_registers[Tile], 0, sizeof(tile_registers[Tile]));
}
template <int Tile>
void load_tile(const float* from, int64_t stride) {
  for (auto& row : tile_registers[Tile]) std::memcpy(row, from, sizeof(row)), from += stride;
}
template <int Tile>
void store_tile(float* to, int64_t stride) {
  for (auto& row : tile_registers[Tile]) std::memcpy(to, row, sizeof(row)), to += stride;
}
template <bool Int8, int Sum, int Left, int Right>
void add_product() {
  using Byte = int8_t __attribute__((may_alias));
  using Whole = uint32_t __attribute__((may_alias));
  for (int r = 0; r < kTile; ++r)
    for (int k = 0; k < kTile; ++k)
      for (int c = 0; c < kTile; ++c) {
        const float *left = &tile_registers[Left][r][k], *right = &tile_registers[Right][k][c];
        float& sum = tile_registers[Sum][r][c];
        if constexpr (Int8) {
          for (int i = 0; i < 4; ++i) (Whole&)sum += ((Byte*)left)[i] * ((Byte*)right)[i];
        } else {
          sum += ((Bf16*)left)[0] * ((Bf16*)right)[0] + ((Bf16*)left)[1] * ((Bf16*)right)[1];
        }
      }
}

#endif

// to[rows][columns] = left[rows][depth] * right[depth][columns], and with `add` what it held.
// `right` and `to` have one stride. The sizes are whole tiles, and the columns an even number of
// them. meanwhile(word) is called for each tile of depth.
template <bool Int8>
struct TileProductOf {
  const float *left, *right;
  float* to;
  int64_t rows, depth, columns, left_stride, stride;
  bool add;

  template <typename Meanwhile>
  void run(Meanwhile meanwhile) const {
    for (int64_t row = 0; row < rows; row += 2 * kTile)
      for (int64_t column = 0; column < columns; column += 2 * kTile)
        rows - row > kTile ? square<true>(row, column, meanwhile)
                           : square<false>(row, column, meanwhile);
  }
  void run() const {
    run([](int64_t) {});
  }

 private:
  // Tiles 0 to 3 hold sums, 4 and 5 the left operand, and 6 and 7 the right.
  template <bool HasLower, typename Meanwhile>
  ALWAYS_INLINE void square(int64_t row, int64_t column, Meanwhile meanwhile) const {
    const int64_t left_stride = this->left_stride, stride = this->stride, depth = this->depth;
    const float *from_left = left + row * left_stride, *from_right = right + column;
    float *upper = to + row * stride + column, *lower = upper + kTile * stride;
    begin<0>(upper), begin<1>(upper + kTile);
    if (HasLower) begin<2>(lower), begin<3>(lower + kTile);
    for (int64_t k = 0; k < depth; k += kTile) {
      load_tile<4>(from_left + k, left_stride);
      load_tile<6>(from_right + k * stride, stride);
      add_product<Int8, 0, 4, 6>();
      load_tile<7>(from_right + k * stride + kTile, stride);
      add_product<Int8, 1, 4, 7>();
      if (HasLower) {
        load_tile<5>(from_left + kTile * left_stride + k, left_stride);
        add_product<Int8, 2, 5, 6>(), add_product<Int8, 3, 5, 7>();
      }
      meanwhile(k);
    }
    store_tile<0>(upper, stride), store_tile<1>(upper + kTile, stride);
    if (HasLower) store_tile<2>(lower, stride), store_tile<3>(lower + kTile, stride);
  }

  template <int Tile>
  ALWAYS_INLINE void begin(const float* from) const {
    add ? load_tile<Tile>(from, stride) : clear_tile<Tile>();
  }
};
using TileProduct = TileProductOf<false>;

}  // namespace
