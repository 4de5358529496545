// Hopper's warpgroup matrix instructions.
#pragma once
#include "codes.cuh"
#include "hopper.cuh"

namespace ferrule {

// An operand in shared memory. `slab_bytes` matters only for one that spans several slabs.
__device__ inline uint64_t describe(const void* first, unsigned slab_bytes = 16) {
  return (shared_address(first) >> 4 & 0x3fff) | uint64_t(slab_bytes >> 4) << 16 |
         uint64_t(1024 >> 4) << 32 | 1ull << 62;
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The compiler may move no arithmetic on these values across this point.
template <int COUNT>
__device__ void pin(float (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(values[i])::"memory");
}

template <int COUNT>
__device__ void pin(int (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(values[i])::"memory");
}

// Until at most PENDING groups are still running.
template <int PENDING>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Likewise, where that means that `sums` are ready.
template <int PENDING, typename T, int COUNT>
__device__ void await_products(T (&sums)[COUNT]) {
  await_products<PENDING>();
  pin(sums);
}

// A warpgroup's 64 x (2 * COUNT) sums: a thread has, in sums[4 * j + 2 * i + e], row
// 16 * warp + 8 * i + lane / 4 and column 8 * j + 2 * (lane % 4) + e.
// They come first among the operands, and so the others' numbers depend on COUNT.
#define FERRULE_EIGHT(as, at)                                                           \
  as(c[at]), as(c[at + 1]), as(c[at + 2]), as(c[at + 3]), as(c[at + 4]), as(c[at + 5]), \
      as(c[at + 6]), as(c[at + 7])
#define FERRULE_SUMS_16(as) FERRULE_EIGHT(as, 0), FERRULE_EIGHT(as, 8)
#define FERRULE_SUMS_24(as) FERRULE_SUMS_16(as), FERRULE_EIGHT(as, 16)
#define FERRULE_SUMS_32(as) FERRULE_SUMS_24(as), FERRULE_EIGHT(as, 24)
#define FERRULE_SUMS_48(as) FERRULE_SUMS_32(as), FERRULE_EIGHT(as, 32), FERRULE_EIGHT(as, 40)
#define FERRULE_SUMS_56(as) FERRULE_SUMS_48(as), FERRULE_EIGHT(as, 48)
#define FERRULE_SUMS_64(as) FERRULE_SUMS_56(as), FERRULE_EIGHT(as, 56)
#define FERRULE_SUMS_80(as) FERRULE_SUMS_64(as), FERRULE_EIGHT(as, 64), FERRULE_EIGHT(as, 72)
#define FERRULE_SUMS_96(as) FERRULE_SUMS_80(as), FERRULE_EIGHT(as, 80), FERRULE_EIGHT(as, 88)
#define FERRULE_SUMS_128(as)                                                                  \
  FERRULE_SUMS_96(as), FERRULE_EIGHT(as, 96), FERRULE_EIGHT(as, 104), FERRULE_EIGHT(as, 112), \
      FERRULE_EIGHT(as, 120)
#define FERRULE_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FERRULE_NAMES_24 FERRULE_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FERRULE_NAMES_32 FERRULE_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FERRULE_NAMES_48 \
  FERRULE_NAMES_32       \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FERRULE_NAMES_56 FERRULE_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FERRULE_NAMES_64 FERRULE_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FERRULE_NAMES_80 \
  FERRULE_NAMES_64       \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define FERRULE_NAMES_96 \
  FERRULE_NAMES_80       \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FERRULE_NAMES_128                                                                        \
  FERRULE_NAMES_96                                                                               \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FERRULE_WGMMA_AS(as, kind, count, width, keep, rest, ...)                              \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " keep                                    \
               ", 0; wgmma.mma_async.sync.aligned.m64n" #width kind " {" FERRULE_NAMES_##count \
               "}, " rest "; }"                                                                \
               : FERRULE_SUMS_##count(as)                                                      \
               : __VA_ARGS__)
#define FERRULE_WGMMA(count, ...)                                       \
  if constexpr (COUNT == count) {                                       \
    if constexpr (std::is_same_v<T, BFloat16>)                          \
      FERRULE_WGMMA_AS("+f", "k16.f32.bf16.bf16", count, __VA_ARGS__);  \
    else FERRULE_WGMMA_AS("+f", "k16.f32.f16.f16", count, __VA_ARGS__); \
  }

// What products of T are added up in.
template <typename T>
using Sum = std::conditional_t<std::is_same_v<T, Int8>, int, float>;

// c = (keep ? c : 0) + a @ b.T over 32 bytes of each row, both in shared memory.
template <typename T, int COUNT>
__device__ void product(Sum<T> (&c)[COUNT], uint64_t a, uint64_t b, int keep) {
#define FERRULE_SHARED "l"(a), "l"(b), "r"(keep)
#define FERRULE_PRODUCT(count, width, keep, operands)                                          \
  if constexpr (COUNT == count) {                                                              \
    if constexpr (std::is_same_v<T, Int8>)                                                     \
      FERRULE_WGMMA_AS("+r", "k32.s32.s8.s8", count, width, keep, operands ", keep",           \
                       FERRULE_SHARED);                                                        \
    else if constexpr (std::is_same_v<T, Fp8>)                                                 \
      FERRULE_WGMMA_AS("+f", "k32.f32.e4m3.e4m3", count, width, keep, operands ", keep, 1, 1", \
                       FERRULE_SHARED);                                                        \
    else FERRULE_WGMMA(count, width, keep, operands ", keep, 1, 1, 0, 0", FERRULE_SHARED)      \
  }
  FERRULE_PRODUCT(16, 32, "%18", "%16, %17")
  FERRULE_PRODUCT(24, 48, "%26", "%24, %25")
  FERRULE_PRODUCT(32, 64, "%34", "%32, %33")
  FERRULE_PRODUCT(48, 96, "%50", "%48, %49")
  FERRULE_PRODUCT(56, 112, "%58", "%56, %57")
  FERRULE_PRODUCT(64, 128, "%66", "%64, %65")
  FERRULE_PRODUCT(80, 160, "%82", "%80, %81")
  FERRULE_PRODUCT(96, 192, "%98", "%96, %97")
  FERRULE_PRODUCT(128, 256, "%130", "%128, %129")
}

// c += a @ b over 16 rows of b, with a in registers.
template <typename T, int COUNT>
__device__ void product(float (&c)[COUNT], uint4 a, uint64_t b) {
#define FERRULE_OPERANDS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(1)
  FERRULE_WGMMA(32, 64, "%37", "{%32, %33, %34, %35}, %36, keep, 1, 1, 1", FERRULE_OPERANDS)
  FERRULE_WGMMA(64, 128, "%69", "{%64, %65, %66, %67}, %68, keep, 1, 1, 1", FERRULE_OPERANDS)
}

}  // namespace ferrule
