// Quantised weights, as ferrule_gpu/packing.py lays them out, and their exact values in 16 bits.
#pragma once
#include <cuda_fp8.h>

#include "device.cuh"

namespace ferrule {

using Fp8 = __nv_fp8_e4m3;
struct Int8 {};
struct Int4 {};

// Calls `work` with the one of these types that has the name.
template <typename... Codes, typename Work>
void with_codes(const std::string& name, Work work) {
  auto named = [&](auto codes) {
    using C = decltype(codes);
    return name == (std::is_same_v<C, Fp8> ? "fp8" : std::is_same_v<C, Int8> ? "int8" : "int4");
  };
  if (!((named(Codes{}) && (work(Codes{}), true)) || ...))
    throw std::runtime_error("no kernel takes codes of " + name);
}

template <typename T>
using Pair = std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat162, __half2>;

template <typename T>
__device__ unsigned times(unsigned a, unsigned b) {
  const Pair<T> c = __hmul2(reinterpret_cast<Pair<T>&>(a), reinterpret_cast<Pair<T>&>(b));
  return reinterpret_cast<const unsigned&>(c);
}

template <typename T>
__device__ unsigned minus(unsigned a, unsigned b) {
  const Pair<T> c = __hsub2(reinterpret_cast<Pair<T>&>(a), reinterpret_cast<Pair<T>&>(b));
  return reinterpret_cast<const unsigned&>(c);
}

// Gives code - zero, for the codes of one group. Nothing is rounded, and nothing is left to cancel.
template <typename T, typename Codes>
struct Widener {
  static constexpr bool BRAIN = std::is_same_v<T, BFloat16>, NIBBLES = std::is_same_v<Codes, Int4>;
  static constexpr int BITS = NIBBLES ? 4 : 8;
  // The power of two at which T counts in ones, and its bits twice.
  static constexpr unsigned BASE = BRAIN ? 128 : 1024, BASE_BITS = BRAIN ? 0x43004300 : 0x64006400;
  unsigned offset;

  __device__ Widener(float zero) {
    if (NIBBLES) zero += BASE;
    offset = pack<T>(zero, zero);
  }

  // The index-th eight of the columns in `loads`.
  __device__ uint4 operator()(const uint4* loads, int index) const {
    const unsigned* words = reinterpret_cast<const unsigned*>(loads) + index * BITS / 4;
    return {pair(words, 0), pair(words, 1), pair(words, 2), pair(words, 3)};
  }

 private:
  // BASE plus the masked bits. The compiler would take two instructions, one for each constant.
  static __device__ unsigned above_base(unsigned word, unsigned mask) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(BASE_BITS));
    return word;
  }

  __device__ unsigned pair(const unsigned* words, int i) const {
    if constexpr (NIBBLES) {
      return minus<T>(above_base(words[0] >> 4 * i, 0x000f000f), offset);
    } else {
      unsigned two;  // bytes, with their signs extended to 16 bits
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(two) : "r"(words[i / 2]), "r"(i % 2 ? 0xb3a2 : 0x9180));
      if constexpr (std::is_same_v<Codes, Int8>)
        return minus<T>(minus<T>(above_base(two, 0x007f007f), above_base(two, 0x00800080)), offset);
      // Each field moves to its place in T, and a power of two makes up for the exponent's bias.
      else if constexpr (BRAIN) return times<T>(two << 4 & 0x87f087f0, 0x7b807b80);
      else return times<T>(two << 7 & 0xbf80bf80, 0x5c005c00);
    }
  }
};

}  // namespace ferrule
