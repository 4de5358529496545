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

// Over each run of `width` lanes.
__device__ inline float sum_across(float value, int width) {
  for (int distance = width / 2; distance; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

__device__ inline float max_across(float value, int width) {
  for (int distance = width / 2; distance; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

template <typename T>
struct alignas(4 * sizeof(T)) Four {
  T elements[4];
  static __device__ Four at(const T* base, int index) {
    return reinterpret_cast<const Four*>(base)[index];
  }
  __device__ float operator[](int i) const { return elements[i]; }
};

}  // namespace ferrule
