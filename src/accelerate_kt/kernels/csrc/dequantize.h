// Dequantizing or upcasting part of a stored row, into the compute type.
#pragma once
#include <algorithm>
#include <type_traits>

#include "vectors.h"

// In the order of `bindings._ELEMENTS`.
enum Element : int64_t { FP32, BF16, FP16, INT8, FP8, INT4, FP4, NL4, EXPONENT, SCALED_FP8 };
constexpr int BITS[] = {32, 16, 16, 8, 8, 4, 4, 4, 8, 8};
constexpr int64_t AHEAD = 8;  // rows to prefetch: the CPU does not look from one row to the next

// One matrix for each expert. Strides are in bytes. A scale covers `block_rows` by `block_columns`.
struct Stack {
  const char *values, *scales;
  int64_t element, scale_element, rows, columns, stride, row_stride, scale_stride, scale_row_stride;
  int64_t block_rows, block_columns;
  const int64_t *order;  // if not null, row `i` is stored as row `order[i]`

  const char *at(int64_t expert, int64_t row, int64_t column) const {
    return values + expert * stride + (order ? order[row] : row) * row_stride + column * BITS[element] / 8;
  }
};

#define NL4_LEVELS -127, -103, -81, -63, -49, -35, -23, -11, 0, 12, 23, 36, 49, 63, 80, 101  // as in nl4.py

inline Words nl4_levels(Words codes) {
#ifdef __AVX512F__
  const __m512i levels = (__m512i)Words{NL4_LEVELS};
  return (Words)_mm512_permutex2var_epi32(levels, (__m512i)codes, levels);
#else
  return (Words)_mm256_shuffle_epi8(_mm256_setr_epi8(NL4_LEVELS, NL4_LEVELS), (__m256i)(codes << 24)) >> 24;
#endif
}

// LANES stored numbers, unscaled.
template <Element E> inline Floats unpack(const char *p) {
  if constexpr (E == FP32) return load<Floats>(p);
  if constexpr (E == BF16) return (Floats)(from_halves(p) << 16);
  if constexpr (E == FP16) return from_fp16(p);
  if constexpr (E == INT8) return __builtin_convertvector(from_bytes(p), Floats);
  if constexpr (E == INT4) return __builtin_convertvector(from_nibbles(p) - 8, Floats);
  if constexpr (E == NL4) return __builtin_convertvector(nl4_levels(from_nibbles(p)), Floats);
  if constexpr (E == FP4) {
    Words code = from_nibbles(p), size = code & 7;
    return (Floats)(((size > 0) & 0x3f000000) + ((size > 1) & size << 22) | (code & 8) << 28);
  }
  if constexpr (E == FP8) {
    Words code = from_bytes(p), size = code & 127, is_tiny = size < 8;
    Words tiny = (Words)(__builtin_convertvector(size, Floats) * 0x1p-9f), normal = (size << 20) + (120 << 23);
    return (Floats)((is_tiny & tiny) | (~is_tiny & normal) | ((size == 127) & 0x7fc00000) | (code & INT32_MIN));
  }
}

inline float scale_at(const char *row, int64_t element, int64_t index) {
  if (element == FP32) return load<float>(row + 4 * index);
  if (element == FP16) return _cvtsh_ss(load<uint16_t>(row + 2 * index));
  if (element == SCALED_FP8) {  // the row starts with a factor. E4M3's bits, moved into an fp16, give it times 2**-8.
    const uint8_t code = row[4 + index];
    return ((code & 127) == 127 ? __builtin_nanf("") : _cvtsh_ss((code & 128) << 8 | (code & 127) << 7) * 256) *
           load<float>(row);
  }
  uint32_t bits = element == BF16 ? uint32_t(load<uint16_t>(row + 2 * index)) << 16
                                  : std::max(uint32_t(uint8_t(row[index])) << 23, 1u << 22);
  return load<float>(&bits);
}

#ifdef __AVX512BF16__
// Four bits have 16 values, so a block's are scaled once, and its codes look them up, 32 at a time.
template <Element E> inline void look_up(const char *from, int64_t count, float scale, bf16 *to) {
  const __m512 levels = (__m512)(unpack<E>("\x10\x32\x54\x76\x98\xba\xdc\xfe") * scale);
  const __m512i table = (__m512i)_mm512_cvtne2ps_pbh(levels, levels);  // twice, since an index has five bits
  for (int64_t done = 0; done < count; done += 32) {
    const Bits pairs = (Bits)_mm512_cvtepu8_epi32(load<__m128i>(from + done / 2));
    store(to + done, _mm512_permutexvar_epi16((__m512i)(pairs | pairs << 12), table));
  }
}
#endif

template <Element E, class T>
void dequantize_as(const Stack &stack, int64_t expert, int64_t row, int64_t first, int64_t count, T *__restrict to) {
  const char *from = stack.at(expert, row, first), *scales = stack.scales;
  const int64_t scale_element = stack.scale_element, width = E >= INT8 ? stack.block_columns : INT32_MAX;
  if (E >= INT8) {
    scales += expert * stack.scale_stride +
              (stack.block_rows == 1 ? row : row / stack.block_rows) * stack.scale_row_stride;
    __builtin_prefetch(scales + AHEAD * stack.scale_row_stride + first / width * BITS[scale_element] / 8);
  }
#ifdef __AVX512BF16__
  if constexpr (BITS[E] == 4 && sizeof(T) == 2)
    if ((width | first | count) % 32 == 0) {
      if (width == 32 && scale_element == BF16) {  // our own formats, in a loop without branches
        for (int64_t done = 0; done < count; done += 32)
          look_up<E>(from + done / 2, 32, scale_at(scales, BF16, (first + done) >> 5), to + done);
        return;
      }
      for (int64_t block = first / width, done = 0, end; done < count; block++, done = end) {
        end = std::min(count, (block + 1) * width - first);
        look_up<E>(from + done / 2, end - done, scale_at(scales, scale_element, block), to + done);
      }
      return;
    }
#endif
  // compressed-tensors multiplies in the type of its scales.
  auto scaled = [](const char *p, float scale, bool is_bf16) {
    const Floats values = E >= INT8 ? unpack<E>(p) * scale : unpack<E>(p);
    return E == INT4 && sizeof(T) == 4 && is_bf16 ? (Floats)rounded(values) : values;
  };
  if (BITS[E] == 4 && width == 32 && scale_element == BF16 && (first | count) % 32 == 0) {  // as above
    for (int64_t done = 0; done < count; done += 32) {
      const float scale = scale_at(scales, BF16, (first + done) >> 5);
#pragma GCC unroll 4
      for (int at = 0; at < 32; at += LANES) put(to + done + at, scaled(from + (done >> 1) + at / 2, scale, true));
    }
    return;
  }
  for (int64_t block = first / width, done = 0; done < count; block++) {
    const float scale = E >= INT8 ? scale_at(scales, scale_element, block) : 1;
    auto convert = [&](const char *p) { put(to + done, scaled(p, scale, scale_element == BF16)); };
    const int64_t end = std::min(count, (block + 1) * width - first);
    for (; done + LANES <= end; done += LANES, from += LANES * BITS[E] / 8) convert(from);
    if (done < end) {  // the end of the row, past which nothing may be read
      char rest[4 * LANES] = {};
      memcpy(rest, from, ((end - done) * BITS[E] + 7) / 8);
      convert(rest);
      done = end;
    }
  }
}

// Reads `count` values of a row, then zeros up to `padded`, which is a multiple of LANES. Rows past the last are zeros.
// Returns `buffer`, or the row itself if that needs no conversion.
template <class T>
const T *read_row(const Stack &stack, int64_t expert, int64_t row, int64_t first, int64_t count, int64_t padded,
                  T *buffer) {
  if (row >= stack.rows) count = 0;
  if (count == padded && stack.element == (sizeof(T) == 4 ? FP32 : BF16))
    return (const T *)stack.at(expert, row, first);
  constexpr decltype(&dequantize_as<FP32, T>) by_element[] = {
      dequantize_as<FP32, T>, dequantize_as<BF16, T>, dequantize_as<FP16, T>, dequantize_as<INT8, T>,
      dequantize_as<FP8, T>, dequantize_as<INT4, T>, dequantize_as<FP4, T>, dequantize_as<NL4, T>};
  if (count) by_element[stack.element](stack, expert, row, first, count, buffer);
  std::fill(buffer + count, buffer + padded, T(0));
  return buffer;
}
