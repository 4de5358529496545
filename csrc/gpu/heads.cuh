// What the attention kernels share. The cache's layout is that of ferrule_gpu/kernels/heads.py.
#pragma once
#include "device.cuh"

namespace ferrule {

constexpr int PAGE = 128;
constexpr float NOTHING = -1e30f;  // the running peak before any score

__device__ inline float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename T>
using Four = Vector<T, 4>;

}  // namespace ferrule
