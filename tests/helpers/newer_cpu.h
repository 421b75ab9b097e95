// AVX-512, its BF16 extension and AMX in software, so that any x86 CPU runs the kernel's code for them.
// It is included before the kernel's source, which is then compiled for AVX2. `-DWITH_AMX` adds the tiles.
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

namespace in_software {
template <class T, int COUNT> struct Lanes {
  typedef T Type __attribute__((vector_size(COUNT * sizeof(T))));
};
template <class T, int COUNT = 16> using Vector = typename Lanes<T, COUNT>::Type;
using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Halves = Vector<uint16_t, 32>;

template <class T, class From> __m512i upcast(From values) {
  return (__m512i) __builtin_convertvector((Vector<T>)values, Vector<int32_t>);
}

inline __m512 from_fp16(__m256i values) {
  Floats result;
  for (int lane = 0; lane < 16; lane++) result[lane] = _cvtsh_ss(((Vector<uint16_t>)values)[lane]);
  return result;
}

inline __m512i set_where(__m512i others, uint16_t mask, uint32_t value) {
  Words result = (Words)others;
  for (int lane = 0; lane < 16; lane++)
    if (mask >> lane & 1) result[lane] = value;
  return (__m512i)result;
}

inline __m512i load_where(uint32_t mask, const void *from) {
  Halves result = {};
  for (int lane = 0; lane < 32; lane++)
    if (mask >> lane & 1) result[lane] = ((const uint16_t *)from)[lane];
  return (__m512i)result;
}

inline __m512i pick_words(__m512i first, __m512i places, __m512i second) {
  Words result, from = (Words)places;
  for (int lane = 0; lane < 16; lane++) result[lane] = ((Words)(from[lane] & 16 ? second : first))[from[lane] & 15];
  return (__m512i)result;
}

inline __m512i pick_halves(__m512i places, __m512i table) {
  Halves result;
  for (int lane = 0; lane < 32; lane++) result[lane] = ((Halves)table)[((Halves)places)[lane] & 31];
  return (__m512i)result;
}

inline __m512 pick_floats(__m512i places, __m512 values) {
  return (__m512)pick_words((__m512i)values, places, (__m512i)values);
}

inline __m512 roots(__m512 values) {
  for (int lane = 0; lane < 16; lane++) values[lane] = __builtin_sqrtf(values[lane]);
  return values;
}

// To the nearest, with ties to even. A subnormal number becomes zero, and a NaN stays one.
inline Vector<uint16_t> to_bf16(__m512 values) {
  Vector<uint16_t> result;
  for (int lane = 0; lane < 16; lane++) {
    const uint32_t bits = ((Words)values)[lane], size = bits & 0x7fffffff, nearest = bits + 0x7fff + (bits >> 16 & 1);
    result[lane] = (size > 0x7f800000 ? bits | 0x400000 : size < 0x800000 ? bits - size : nearest) >> 16;
  }
  return result;
}

inline __m512i both_to_bf16(__m512 high, __m512 low) {
  const Vector<uint16_t> halves[] = {to_bf16(low), to_bf16(high)};
  __m512i result;
  memcpy(&result, halves, sizeof result);
  return result;
}

inline Floats add_pairs(Floats sums, Words a, Words b) {
  return sums + (Floats)(a & 0xffff0000) * (Floats)(b & 0xffff0000) + (Floats)(a << 16) * (Floats)(b << 16);
}

inline thread_local Words tiles[8][16];

inline void load_tile(int tile, const void *from, int64_t stride) {
  for (int row = 0; row < 16; row++) memcpy(&tiles[tile][row], (const char *)from + row * stride, 64);
}

inline void store_tile(int tile, void *to, int64_t stride) {
  for (int row = 0; row < 16; row++) memcpy((char *)to + row * stride, &tiles[tile][row], 64);
}

inline void add_product_of_tiles(Words *sums, const Words *left, const Words *right) {
  for (int row = 0; row < 16; row++)
    for (int word = 0; word < 16; word++)
      sums[row] = (Words)add_pairs((Floats)sums[row], Words{} + left[row][word], right[word]);
}
}  // namespace in_software

#define __AVX512F__ 1
#define _mm512_cvtepi8_epi32 in_software::upcast<int8_t>
#define _mm512_cvtepu8_epi32 in_software::upcast<uint8_t>
#define _mm512_cvtepu16_epi32 in_software::upcast<uint16_t>
#define _mm512_cvtph_ps in_software::from_fp16
#define _mm512_set1_epi32(value) in_software::set_where(__m512i{}, 0xffff, value)
#define _mm512_mask_set1_epi32 in_software::set_where
#define _mm512_maskz_loadu_epi16 in_software::load_where
#define _mm512_permutex2var_epi32 in_software::pick_words
#define _mm512_permutexvar_ps in_software::pick_floats
#define _mm512_sqrt_ps in_software::roots
#define _mm512_permutexvar_epi16 in_software::pick_halves

#define __AVX512BF16__ 1
#define _mm512_cvtneps_pbh in_software::to_bf16
#define _mm512_cvtne2ps_pbh in_software::both_to_bf16
#define _mm512_dpbf16_ps(sums, a, b) in_software::add_pairs(sums, (in_software::Words)a, (in_software::Words)b)

#ifdef WITH_AMX
#define __AMX_BF16__ 1
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadd in_software::load_tile
#define _tile_stream_loadd in_software::load_tile
#define _tile_stored in_software::store_tile
#define _tile_zero(tile) memset(in_software::tiles[tile], 0, sizeof in_software::tiles[tile])
#define _tile_dpbf16ps(sums, left, right) \
  in_software::add_product_of_tiles(in_software::tiles[sums], in_software::tiles[left], in_software::tiles[right])
// Here every tile always has 16 rows of 64 bytes, so the two instructions that shape them assemble to nothing.
asm(".macro ldtilecfg shapes\n.endm\n.macro tilerelease\n.endm");
#endif
