// The few operations in which AVX2 and AVX-512 differ.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX512F__
constexpr int LANES = 16, TILE_VECTORS = 4;
#else
constexpr int LANES = 8, TILE_VECTORS = 2;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint16_t bf16;

template <class V> inline V load(const void *from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}
template <class V> inline void store(void *to, V value) { memcpy(to, &value, sizeof value); }

inline float widened(float value) { return value; }
inline float widened(bf16 value) {
  const uint32_t bits = uint32_t(value) << 16;
  return load<float>(&bits);
}

inline Bits rounded(Floats values) {  // to the nearest bf16, which is left in the upper half
  Bits bits = (Bits)values;
  return (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

#ifdef __AVX512F__
inline Words from_bytes(const void *p) { return (Words)_mm512_cvtepi8_epi32(load<__m128i>(p)); }
inline Words from_halves(const void *p) { return (Words)_mm512_cvtepu16_epi32(load<__m256i>(p)); }
inline Floats square_root(Floats values) { return (Floats)_mm512_sqrt_ps((__m512)values); }
inline Floats permuted(Floats values, Bits order) {
  return (Floats)_mm512_permutexvar_ps((__m512i)order, (__m512)values);
}
inline Floats from_fp16(const void *p) { return (Floats)_mm512_cvtph_ps(load<__m256i>(p)); }
inline Words from_nibbles(const void *p) {
  __m512i both = _mm512_mask_set1_epi32(_mm512_set1_epi32(load<int>(p)), 0xff00, load<int>((const char *)p + 4));
  return (Words)both >> Words{0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28} & 15;
}
inline void zip(Words a, Words b, Words &low, Words &high) {
  const Words order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  low = (Words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)order, (__m512i)b);
  high = (Words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(order + 8), (__m512i)b);
}
#else
inline Words from_bytes(const void *p) { return (Words)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<long long>(p))); }
inline Words from_halves(const void *p) { return (Words)_mm256_cvtepu16_epi32(load<__m128i>(p)); }
inline Floats square_root(Floats values) { return (Floats)_mm256_sqrt_ps((__m256)values); }
inline Floats permuted(Floats values, Bits order) {
  return (Floats)_mm256_permutevar8x32_ps((__m256)values, (__m256i)order);
}
inline Floats from_fp16(const void *p) { return (Floats)_mm256_cvtph_ps(load<__m128i>(p)); }
inline Words from_nibbles(const void *p) { return (Words{} + load<int>(p)) >> Words{0, 4, 8, 12, 16, 20, 24, 28} & 15; }
inline void zip(Words a, Words b, Words &low, Words &high) {
  __m256i x = _mm256_unpacklo_epi32((__m256i)a, (__m256i)b), y = _mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
  low = (Words)_mm256_permute2x128_si256(x, y, 0x20);
  high = (Words)_mm256_permute2x128_si256(x, y, 0x31);
}
#endif

inline void put(float *to, Floats values) { store(to, values); }
inline Floats add_product(Floats sum, Words a, Words b, float) { return sum + (Floats)a * (Floats)b; }

#ifdef __AVX512BF16__
inline void put(bf16 *to, Floats values) { store(to, _mm512_cvtneps_pbh((__m512)values)); }
inline Floats add_product(Floats sum, Words a, Words b, bf16) {  // each word holds two neighbors in the sum
  return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
}
#else
inline void put(bf16 *to, Floats values) { store(to, __builtin_convertvector(rounded(values) >> 16, Halves)); }
#endif
