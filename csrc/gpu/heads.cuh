// What the attention kernels share. The cache's layout is that of ferrule_gpu/kernels/heads.py.
#pragma once
#include "codes.cuh"

namespace ferrule {

constexpr int PAGE = 128;
constexpr float NOTHING = -1e30f;  // the running peak before any score

__device__ inline float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename T>
using Four = Vector<T, 4>;

// A cache's element E is the model's own T, or fp8 as in ferrule_gpu/kernels/cache_codes.py.
template <typename E>
constexpr bool CODED = std::is_same_v<E, Fp8>;
template <typename E>
using Operand = std::conditional_t<CODED<E>, Float16, E>;

// Calls work(T{}, E{}).
template <typename Work>
void with_types(bool bfloat16, bool coded, Work work) {
  auto typed = [&](auto zero) { coded ? work(zero, Fp8{}) : work(zero, zero); };
  bfloat16 ? typed(BFloat16{}) : typed(Float16{});
}

// Eight codes as float16, in the same order.
__device__ inline uint4 widen(uint2 codes) {
  auto four = [](unsigned word, unsigned& low, unsigned& high) {
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2;"
        "cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
        : "=r"(low), "=r"(high)
        : "r"(word));
  };
  uint4 wide;
  four(codes.x, wide.x, wide.y), four(codes.y, wide.z, wide.w);
  return wide;
}

}  // namespace ferrule
