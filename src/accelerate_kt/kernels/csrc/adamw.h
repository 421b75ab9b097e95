// AdamW on bf16 weights with 8-bit moments, and bf16 sums, all rounded stochastically. adamw.py has the format.
#pragma once
#include "dequantize.h"

constexpr int64_t MOMENT_BLOCK = 256;
constexpr int32_t LOWEST_ROOT = (127 << 4) - 255;  // the bits of the float that code 0 stands for, shifted right by 19

typedef int8_t Bytes __attribute__((vector_size(LANES)));

struct Adam {
  float beta1, gain1, beta2, gain2, eps, decay, step_size, correction;
};

template <class V> inline V mixed(V x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

inline Bits counting_from(uint32_t first) {
  static constexpr uint32_t LANE[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Bits>(LANE) + first;
}

inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

inline bf16 bound_of(Floats values, float factor) {  // the next bf16 at or above the largest value times `factor`
#pragma GCC unroll 4
  for (uint32_t span = 1; span < LANES; span *= 2) values = larger(values, permuted(values, counting_from(0) ^ span));
  const float most = values[0] * factor;
  return (load<uint32_t>(&most) + 0xffff) >> 16;
}

inline Floats root_of(Words codes, float scale) { return (Floats)((codes + LOWEST_ROOT) << 19) * scale; }

inline void put_stochastically(bf16 *to, Floats values, Bits noise) {
  store(to, __builtin_convertvector(((Bits)values + (noise & 0xffff)) >> 16, Halves));
}

inline void adamw_block(bf16 *weights, const bf16 *grads, int8_t *ratios, uint8_t *roots, bf16 *scales,
                        uint32_t counter, const Adam adam) {
  constexpr int COUNT = MOMENT_BLOCK / LANES;
  Floats firsts[COUNT], new_roots[COUNT], most = {};
  Bits noises[COUNT];
  float ratio_scale = widened(scales[0]), root_scale = widened(scales[1]);
  for (int i = 0, at = 0; i < COUNT; i++, at += LANES) {
    const Floats grad = unpack<BF16>((const char *)(grads + at)),
                 old = root_of(from_bytes(roots + at) & 255, root_scale);
    firsts[i] = unpack<INT8>((const char *)ratios + at) * ratio_scale * old * adam.beta1 + grad * adam.gain1;
    new_roots[i] = square_root(old * old * adam.beta2 + grad * grad * adam.gain2);
    most = larger(most, new_roots[i]);
    const Floats update = firsts[i] * adam.step_size / (new_roots[i] * adam.correction + adam.eps);
    const Floats weight = unpack<BF16>((const char *)(weights + at));
    const Bits noise = mixed(counting_from(counter + at));
    put_stochastically(weights + at, weight - (weight * adam.decay + update), noise);
    noises[i] = (noise & 0xffff0000) | (noise * 0x9e3779b1u) >> 16;
  }
  root_scale = widened(scales[1] = (bound_of(most, 1) + 0x7f) & 0xff80);  // a power of two
  float inverse = root_scale > 0 ? 1 / root_scale : 0;
  most = Floats{};
  for (int i = 0; i < COUNT; i++) {
    Words codes = (Words)(((Bits)(new_roots[i] * inverse) + (noises[i] >> 16 << 3)) >> 19) - LOWEST_ROOT;
    codes = codes < 0 ? Words{} : codes > 255 ? Words{} + 255 : codes;
    store(roots + i * LANES, __builtin_convertvector(codes, Bytes));
    firsts[i] = root_scale > 0 ? firsts[i] / root_of(codes, root_scale) : Floats{};
    most = larger(most, (Floats)((Bits)firsts[i] & 0x7fffffff));
  }
  scales[0] = bound_of(most, 1.f / 127);
  if (widened(scales[0]) < 0x1p-40f) scales[0] = 0;  // or an unused expert would decay into slow subnormal numbers
  inverse = scales[0] ? 1 / widened(scales[0]) : 0;
  for (int i = 0; i < COUNT; i++) {
    const Floats offset = __builtin_convertvector((Words)(noises[i] & 0xffff), Floats) * 0x1p-16f + 128;
    const Words codes = __builtin_convertvector(firsts[i] * inverse + offset, Words) - 128;
    store(ratios + i * LANES, __builtin_convertvector(codes > 127 ? Words{} + 127 : codes, Bytes));
  }
}

// The tensors are [experts, size], and `scales` is [experts, blocks, 2]. Expert `e` draws its noise from `seed + e`.
inline void adamw(bf16 *weights, const bf16 *grads, int8_t *ratios, uint8_t *roots, bf16 *scales, int64_t experts,
                  int64_t size, uint32_t seed, const Adam &adam, int64_t threads) {
  const int64_t blocks = (size + MOMENT_BLOCK - 1) / MOMENT_BLOCK;
#pragma omp parallel for num_threads(threads) if (experts * size > 1 << 15)
  for (int64_t block = 0; block < experts * blocks; block++) {
    const int64_t expert = block / blocks, first = block % blocks * MOMENT_BLOCK, at = expert * size + first;
    const int64_t count = std::min(MOMENT_BLOCK, size - first);
    const uint32_t counter = mixed(uint32_t(seed + expert)) + first;
    if (count == MOMENT_BLOCK) {
      adamw_block(weights + at, grads + at, ratios + at, roots + at, scales + 2 * block, counter, adam);
      continue;
    }
    bf16 w[MOMENT_BLOCK] = {}, g[MOMENT_BLOCK] = {};
    int8_t m[MOMENT_BLOCK] = {};
    uint8_t v[MOMENT_BLOCK] = {};
    std::copy_n(weights + at, count, w), std::copy_n(grads + at, count, g);
    std::copy_n(ratios + at, count, m), std::copy_n(roots + at, count, v);
    adamw_block(w, g, m, v, scales + 2 * block, counter, adam);
    std::copy_n(w, count, weights + at), std::copy_n(m, count, ratios + at), std::copy_n(v, count, roots + at);
  }
}

inline void add_vector(bf16 *sums, const bf16 *terms, uint32_t counter) {
  const Floats sum = unpack<BF16>((const char *)sums) + unpack<BF16>((const char *)terms);
  put_stochastically(sums, sum, mixed(counting_from(counter) ^ (Bits)sum));
}

inline void add_bf16(bf16 *sums, const bf16 *terms, int64_t experts, int64_t size, uint32_t seed, int64_t threads) {
  for (int64_t expert = 0; expert < experts; expert++, sums += size, terms += size) {
    const uint32_t counter = mixed(uint32_t(seed + expert));
    const int64_t whole = size / LANES * LANES;
#pragma omp parallel for num_threads(threads) if (size > 1 << 15)
    for (int64_t at = 0; at < whole; at += LANES) add_vector(sums + at, terms + at, counter + at);
    bf16 a[LANES] = {}, b[LANES] = {};
    std::copy_n(sums + whole, size - whole, a), std::copy_n(terms + whole, size - whole, b);
    add_vector(a, b, counter + whole);
    std::copy_n(a, size - whole, sums + whole);
  }
}
