// Hopper's asynchronous parts: tensor copies, their barriers, and warpgroup matrix instructions.
//
// A matrix in shared memory is a row of slabs, each 64 columns (128 bytes) wide and aligned to
// 1,024 bytes. Within a slab, the 16-byte chunk c of row r lies at chunk c ^ (r % 8).
#pragma once
#include <cuda.h>

#include <cuda/ptx>

#include "device.cuh"

namespace ferrule {

constexpr int SLAB = 64, WARPGROUP = 128;

// Describes a row-major matrix of 16-bit elements, of which one copy takes `box_rows` of one slab.
// What lies outside the matrix arrives as zeros.
inline CUtensorMap tensor_map(Address data, size_t rows, size_t columns, unsigned box_rows) {
  static const auto encode = [] {  // looked up, so that the module loads where there is no driver
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {columns, rows}, row_bytes[] = {columns * 2};
  const cuuint32_t box[] = {SLAB, box_rows}, steps[] = {1, 1};
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, reinterpret_cast<void*>(data), sizes,
             row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    throw std::runtime_error("the matrix cannot be described to the copy engine");
  }
  return map;
}

template <int HEIGHT>
struct alignas(1024) Slab {
  uint4 chunks[HEIGHT][8];
  __device__ uint4& chunk(int row, int index) { return chunks[row][index ^ (row % 8)]; }
};

__device__ inline unsigned shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Dynamic shared memory is aligned to only 16 bytes, so a launch asks for 1,024 more.
template <typename Layout>
__device__ Layout& shared_as() {
  extern __shared__ char dynamic[];
  return *reinterpret_cast<Layout*>(dynamic + (-shared_address(dynamic) & 1023));
}

// Use n of a buffer that a producer fills and consumers drain.
struct Handover {
  uint64_t filled, drained;

  __device__ void init(unsigned consumer_warps) {
    cuda::ptx::mbarrier_init(&filled, 1);
    cuda::ptx::mbarrier_init(&drained, consumer_warps);
  }
  __device__ void begin_filling(int use, unsigned num_bytes) {
    namespace ptx = cuda::ptx;
    while (!ptx::mbarrier_try_wait_parity(&drained, ~use & 1)) {
    }
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &filled,
                                   num_bytes);
  }
  __device__ void copy(void* to, const CUtensorMap& map, int row, int column) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
        "l"(&map), "r"(column), "r"(row), "r"(shared_address(&filled))
        : "memory");
  }
  __device__ void await(int use) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&filled, use & 1)) {
    }
  }
  __device__ void release() {
    if (threadIdx.x % LANES == 0) static_cast<void>(cuda::ptx::mbarrier_arrive(&drained));
  }
};

// Makes this thread's stores to shared memory visible to the copy engine and the matrix units.
__device__ inline void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
__device__ inline void meet(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
__device__ inline void pass(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

template <int COUNT>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// An operand in shared memory. `slab_bytes` matters only for one that spans several slabs.
__device__ inline uint64_t describe(const void* first, unsigned slab_bytes = 16) {
  return shared_address(first) >> 4 | uint64_t(slab_bytes >> 4) << 16 | uint64_t(1024 >> 4) << 32 |
         1ull << 62;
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

// Until at most PENDING groups are still running, and so `sums` are ready.
template <int PENDING, int COUNT>
__device__ void await_products(float (&sums)[COUNT]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  pin(sums);
}

// A warpgroup's 64 x (2 * COUNT) sums: a thread has, in sums[4 * j + 2 * i + e], row
// 16 * warp + 8 * i + lane / 4 and column 8 * j + 2 * (lane % 4) + e. The sums come first among
// the operands, and so the others' numbers depend on COUNT.
#define FERRULE_SUMS_8(at)                                                         \
  "+f"(c[at]), "+f"(c[at + 1]), "+f"(c[at + 2]), "+f"(c[at + 3]), "+f"(c[at + 4]), \
      "+f"(c[at + 5]), "+f"(c[at + 6]), "+f"(c[at + 7])
#define FERRULE_SUMS_16(at) FERRULE_SUMS_8(at), FERRULE_SUMS_8(at + 8)
#define FERRULE_SUMS_32(at) FERRULE_SUMS_16(at), FERRULE_SUMS_16(at + 16)
#define FERRULE_SUMS_64(at) FERRULE_SUMS_32(at), FERRULE_SUMS_32(at + 32)
#define FERRULE_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FERRULE_NAMES_16 FERRULE_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FERRULE_NAMES_32 \
  FERRULE_NAMES_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FERRULE_NAMES_64                                                             \
  FERRULE_NAMES_32                                                                   \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FERRULE_WGMMA_AS(type, count, width, keep, rest, ...)                           \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " keep                             \
               ", 0; wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type \
               " {" FERRULE_NAMES_##count "}, " rest "; }"                              \
               : FERRULE_SUMS_##count(0)                                                \
               : __VA_ARGS__)
#define FERRULE_WGMMA(count, ...)                                                            \
  if constexpr (COUNT == count) {                                                            \
    if constexpr (std::is_same_v<T, BFloat16>) FERRULE_WGMMA_AS("bf16", count, __VA_ARGS__); \
    else FERRULE_WGMMA_AS("f16", count, __VA_ARGS__);                                        \
  }

// c = (keep ? c : 0) + a @ b.T over 16 columns, both in shared memory.
template <typename T, int COUNT>
__device__ void product(float (&c)[COUNT], uint64_t a, uint64_t b, int keep) {
  static_assert(COUNT == 64);
  FERRULE_WGMMA(64, 128, "%66", "%64, %65, keep, 1, 1, 0, 0", "l"(a), "l"(b), "r"(keep))
}

// c += a @ b over 16 rows of b, with a in registers.
template <typename T, int COUNT>
__device__ void product(float (&c)[COUNT], uint4 a, uint64_t b) {
#define FERRULE_OPERANDS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(1)
  FERRULE_WGMMA(32, 64, "%37", "{%32, %33, %34, %35}, %36, keep, 1, 1, 1", FERRULE_OPERANDS)
  FERRULE_WGMMA(64, 128, "%69", "{%64, %65, %66, %67}, %68, keep, 1, 1, 1", FERRULE_OPERANDS)
}

}  // namespace ferrule
