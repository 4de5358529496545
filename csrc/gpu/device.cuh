// All that differs between CUDA and HIP.
//
// `multiply` adds the product of GROUPS * ROWS rows of `left` (16 at most) and ROWS rows of `right`
// over 32 columns. A lane gives 8 consecutive columns, its quarter, of one row in each ROWS. That
// is not how the matrix instructions number the columns, but a dot product does not mind. For each
// group, the lane is left with its row times SUMS rows of `right`, from quarter * SUMS on.
#pragma once
#include <algorithm>
#include <stdexcept>
#include <type_traits>

#include "ops.h"

#ifdef __HIP__
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define GPU(name) cuda##name
#endif

namespace ferrule {

#ifdef __HIP__

using BFloat16 = __bf16;
using Float16 = _Float16;
constexpr int LANES = 64, ROWS = 16, SUMS = 4;
__device__ inline int row_of(int lane) { return lane % 16; }
__device__ inline int quarter_of(int lane) { return lane / 16; }

template <typename T>
__device__ void multiply(float (&sums)[4], const uint4 (&left)[1], uint4 right) {
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
  constexpr bool brain = std::is_same_v<T, BFloat16>;
  using Element = std::conditional_t<brain, short, _Float16>;
  using Four = Element __attribute__((ext_vector_type(4)));
  using Sums = float __attribute__((ext_vector_type(4)));
  struct Halves {
    Four half[2];
  };
  const auto a = __builtin_bit_cast(Halves, right), b = __builtin_bit_cast(Halves, left[0]);
  Sums c = {sums[0], sums[1], sums[2], sums[3]};
  for (int i = 0; i < 2; i++) {
    if constexpr (brain)
      c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a.half[i], b.half[i], c, 0, 0, 0);
    else c = __builtin_amdgcn_mfma_f32_16x16x16f16(a.half[i], b.half[i], c, 0, 0, 0);
  }
  for (int i = 0; i < SUMS; i++) sums[i] = c[i];
#else
  __builtin_trap();
#endif
}

__device__ inline uint4 load_streaming(const void* from) {
  return *static_cast<const uint4*>(from);
}

#else

using BFloat16 = __nv_bfloat16;
using Float16 = __half;
constexpr int LANES = 32, ROWS = 8, SUMS = 2;
__device__ inline int row_of(int lane) { return lane / 4; }
__device__ inline int quarter_of(int lane) { return lane % 4; }

// The instruction itself: 16 x 16 times the transpose of 8 x 16.
template <typename T>
__device__ void mma(float (&c)[4], uint4 a, uint2 b) {
#define FERRULE_MMA(type)                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32"                                                            \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, BFloat16>) FERRULE_MMA("bf16");
  else FERRULE_MMA("f16");
#undef FERRULE_MMA
}

template <typename T, int GROUPS>
__device__ void multiply(float (&sums)[4], const uint4 (&left)[GROUPS], uint4 right) {
  const uint4 upper = left[0], lower = GROUPS == 2 ? left[GROUPS - 1] : uint4{};
  mma<T>(sums, {upper.x, lower.x, upper.y, lower.y}, {right.x, right.y});
  mma<T>(sums, {upper.z, lower.z, upper.w, lower.w}, {right.z, right.w});
}

template <typename T>
__device__ unsigned pack(float low, float high) {
  unsigned word;
  if constexpr (std::is_same_v<T, BFloat16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

template <typename T>
__device__ float2 unpack(unsigned word) {
  if constexpr (std::is_same_v<T, BFloat16>)
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  else return __half22float2(reinterpret_cast<const __half2&>(word));
}

// COUNT 16-bit elements that move with one instruction.
template <int COUNT>
struct alignas(2 * COUNT) Words {
  unsigned words[COUNT / 2];
  static __device__ Words at(const void* from) { return *static_cast<const Words*>(from); }
};

// Of bfloat16. Only four at a time are added up in that type, which halves the instructions.
__device__ inline float sum_of_squares(Words<8> values) {
  unsigned added = 0;
  for (const unsigned pair : values.words)
    asm("fma.rn.bf16x2 %0, %1, %1, %0;" : "+r"(added) : "r"(pair));
  const float2 wide = unpack<BFloat16>(added);
  return wide.x + wide.y;
}

template <int COUNT, typename T>
__device__ void store_if(bool wanted, T* to, const float* values) {
  Words<COUNT> packed;
  for (int i = 0; i < COUNT / 2; i++) {
    packed.words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
    // Or each store's arithmetic would get a branch of its own.
    asm volatile("" : "+r"(packed.words[i]));
  }
  if (wanted) *reinterpret_cast<Words<COUNT>*>(to) = packed;
}

// For what all lanes have in common. It can then stay in a uniform register, and is not worked out
// again at each use.
__device__ inline int uniform(int value) { return __shfl_sync(~0u, value, 0); }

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

// What lies around one address.
__device__ inline void prefetch_to_l1(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}
__device__ inline void prefetch_to_l2(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// For what is read once: it skips L1, and is the first to leave L2.
__device__ inline uint4 load_streaming(const void* from) {
  uint4 value;
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], policy; }"
      : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
      : "l"(from));
  return value;
}

#endif

// Dependent launch, under the rules of ferrule_gpu/kernels/overlap.py. No pointer here may be
// __restrict__, or the compiler could move its loads above the wait.
enum Release { AT_START, AFTER_WAIT, AFTER_LOOP };

#if __CUDA_ARCH__ >= 900
__device__ inline void wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ inline void release_if(bool now) {
  if (now) asm volatile("griddepcontrol.launch_dependents;");
}
__device__ inline void prefetch(const void* from, int num_bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(num_bytes));
}
#else
__device__ inline void wait() {}
__device__ inline void release_if(bool) {}
__device__ inline void prefetch(const void*, int) {}
#endif

template <typename T, int COUNT>
struct alignas(COUNT * sizeof(T)) Vector {
  T elements[COUNT];
  static __device__ Vector at(const T* base, int index = 0) {
    return reinterpret_cast<const Vector*>(base)[index];
  }
  __device__ float operator[](int i) const { return elements[i]; }
};

__device__ inline float gated(float gate, float value) {
  return __fdividef(gate, 1 + __expf(-gate)) * value;
}

inline void check(GPU(Error_t) status) {
  if (status != GPU(Success)) {
    static_cast<void>(GPU(GetLastError)());  // so that it is not blamed on the next call
    throw std::runtime_error(GPU(GetErrorString)(status));
  }
}

struct Launch {
  dim3 grid;
  int warps;
  size_t shared_bytes;
  bool dependent;
  Address stream;
  unsigned cluster = 1;
  unsigned shared_percent =
      0;  // of the memory that it divides with L1. Zero leaves it to the driver

  template <typename Problem>
  void operator()(void (*kernel)(Problem), const Problem& problem) const {
#ifdef __HIP__
    kernel<<<grid, warps * LANES, shared_bytes, hipStream_t(stream)>>>(problem);
    check(hipGetLastError());
#else
    if (shared_bytes > 32 * 1024) {  // only ever raised, since a graph may hold a larger launch
      cudaFuncAttributes limits;
      check(cudaFuncGetAttributes(&limits, kernel));
      const int most = std::max<int>(limits.maxDynamicSharedSizeBytes, shared_bytes);
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    }
    cudaLaunchAttribute attributes[3];
    cudaLaunchConfig_t config = {grid, dim3(warps * LANES), shared_bytes, cudaStream_t(stream),
                                 attributes};
    auto add = [&](cudaLaunchAttributeID id) -> auto& {
      return (attributes[config.numAttrs++] = {id}).val;
    };
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        dependent;
    if (cluster > 1) add(cudaLaunchAttributeClusterDimension).clusterDim = {cluster, 1, 1};
    if (shared_percent)
      add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout = shared_percent;
    check(cudaLaunchKernelEx(&config, kernel, problem));
#endif
  }
};

}  // namespace ferrule
