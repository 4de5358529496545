// Hopper's asynchronous parts: tensor copies, barriers, and a cluster's shared memory.
//
// A matrix in shared memory is a row of slabs, each 64 columns (128 bytes) wide and aligned to
// 1,024 bytes. Within a slab, the 16-byte chunk c of row r lies at chunk c ^ (r % 8).
#pragma once
#include <cuda.h>

#include <cuda/ptx>

#include "device.cuh"

namespace ferrule {

constexpr int SLAB = 64, WARPGROUP = 128;

// One dimension of a tensor of 16-bit elements, and how much of it one copy takes.
struct Axis {
  size_t size, stride;
  unsigned box;
};

// The axes go from the innermost out. What lies outside the tensor arrives as zeros.
template <size_t RANK>
CUtensorMap tensor_map(Address data, const Axis (&axes)[RANK]) {
  static const auto encode = [] {  // looked up, so that the module loads where there is no driver
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t sizes[RANK], stride_bytes[RANK];
  cuuint32_t box[RANK], steps[RANK];
  for (size_t i = 0; i < RANK; i++)
    sizes[i] = axes[i].size, stride_bytes[i] = 2 * axes[i].stride, box[i] = axes[i].box,
    steps[i] = 1;
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, RANK, reinterpret_cast<void*>(data), sizes,
             stride_bytes + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    throw std::runtime_error("the matrix cannot be described to the copy engine");
  }
  return map;
}

// A row-major matrix, of which one copy takes `box_rows` of one slab.
inline CUtensorMap tensor_map(Address data, size_t rows, size_t columns, unsigned box_rows) {
  return tensor_map(data, {{columns, 1, SLAB}, {rows, columns, box_rows}});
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

template <typename Shared>
__device__ Shared* uniform(Shared* pointer) {
  return static_cast<Shared*>(__cvta_shared_to_generic(uniform(shared_address(pointer))));
}

// True in one lane of the warp.
__device__ inline bool elected() {
  unsigned chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

__device__ inline void expect_bytes(uint64_t* barrier, unsigned num_bytes) {
  namespace ptx = cuda::ptx;
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier,
                                 num_bytes);
}

__device__ inline void await_phase(uint64_t* barrier, int phase) {
  while (!cuda::ptx::mbarrier_try_wait_parity(barrier, phase & 1)) {
  }
}

__device__ inline void prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// What is read only once should be the first to leave L2.
__device__ inline uint64_t eviction_policy(bool read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

// Use n of a buffer that producers fill and consumers drain.
struct Handover {
  uint64_t filled, drained;

  __device__ void init(unsigned producers, unsigned consumer_warps) {
    cuda::ptx::mbarrier_init(&filled, producers);
    cuda::ptx::mbarrier_init(&drained, consumer_warps);
  }
  __device__ void begin_filling(int use, unsigned num_bytes) {
    await_phase(&drained, use - 1);
    expect_bytes(&filled, num_bytes);
  }
  __device__ void copy(void* to, const CUtensorMap& map, int row, int column) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
        "l"(&map), "r"(column), "r"(row), "r"(shared_address(&filled))
        : "memory");
  }
  __device__ void copy_5d(void* to, const CUtensorMap& map, int outermost, int column,
                          uint64_t policy) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2, 0, 0, 0, %3}], [%4], %5;" ::"r"(shared_address(to)),
        "l"(&map), "r"(column), "r"(outermost), "r"(shared_address(&filled)), "l"(policy)
        : "memory");
  }
  __device__ void await(int use) { await_phase(&filled, use); }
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

// Every thread of the cluster joins. Whoever has then waited may use the other blocks' barriers.
__device__ inline void join_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
__device__ inline void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Where a place in this block's shared memory lies in another block of the cluster.
__device__ inline unsigned address_in(int block, const void* pointer) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(block));
  return address;
}

// Stores to another block, and counts the bytes on a barrier there.
__device__ inline void post(unsigned to, float value, unsigned barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(to),
      "f"(value), "r"(barrier)
      : "memory");
}
__device__ inline void post(unsigned to, float4 v, unsigned barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::
          "r"(to),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(barrier)
      : "memory");
}

template <int COUNT>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

}  // namespace ferrule
