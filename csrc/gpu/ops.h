// The native kernels as the host sees them. They take raw addresses and streams, so that a build is
// tied to no version of torch. Each throws std::runtime_error if it cannot be launched.
#pragma once
#include <cstdint>
#include <string>

namespace ferrule {

using Address = std::uintptr_t;

// The virtual architecture of the code that the current device would run, such as 90.
int architecture();

// The Triton kernels of the same names in ferrule_gpu/kernels say what the arguments mean.
void linear(Address x, Address weight, Address bias, Address out, int rows, int n, int k, bool norm,
            bool swiglu, bool residual, float eps, int tiles, int depth, int warps, int release,
            int prefetch_bytes, bool bfloat16, bool dependent_launch, Address stream);

// CUDA only. A `group` of zero is the whole row.
void quantised_linear(Address x, Address norm_weight, Address weight, Address scales, Address bias,
                      Address out, const std::string& codes, int group, bool zeros, int rows, int n,
                      int k, bool swiglu, bool residual, float eps, int tiles, int depth, int warps,
                      int release, bool bfloat16, bool dependent_launch, Address stream);

// CUDA only. `gate` is "silu", "gelu" or empty.
void lora_down(Address x, Address down, Address ranks, Address inner, Address squares,
               Address order, Address starts, int slots, int groups, int k, int rank, int splits,
               int passes, bool ahead, int shared_percent, bool bfloat16, bool dependent_launch,
               Address stream);
void lora_up(Address product, Address up, Address spans, Address out, Address inner,
             Address squares, Address order, Address starts, int slots, int groups, int reach,
             int n, int k, int rank, int splits, const std::string& gate, bool residual, float eps,
             float scale, int warps, int rounds, int shared_percent, bool bfloat16,
             bool dependent_launch, Address stream);

// CUDA only, from Hopper on. If there are `scales`, the cache is fp8.
void decode(Address qkv, Address q_norm, Address k_norm, Address scales, Address rope, Address keys,
            Address values, Address table, Address lengths, Address out, int requests, int kv_heads,
            int group, int head_size, int table_width, int window, float scale, float eps,
            int splits, int warps, int release, int prefetch_rounds, bool claims_l1, bool bfloat16,
            bool dependent_launch, Address stream);

// CUDA only, on Hopper alone.
void matmul(Address x, Address weight, Address bias, Address out, int rows, int n, int k, bool norm,
            bool swiglu, bool residual, float eps, int height, int width, int splits, int stages,
            int blocks, bool bfloat16, bool dependent_launch, Address stream);

// Both operands are 8-bit codes, with a scale for each row.
void quantised_matmul(Address x, Address x_scales, Address weight, Address scales, Address bias,
                      Address out, const std::string& codes, int rows, int n, int k, bool swiglu,
                      bool residual, int height, int width, int splits, int stages, int blocks,
                      bool bfloat16, bool dependent_launch, Address stream);

void prefill(Address qkv, Address q_norm, Address scales, Address rope, Address keys,
             Address values, Address table, Address positions, Address items, Address members,
             Address out, int cache_rows, int kv_heads, int group, int head_size, int table_width,
             float scale, float eps, int blocks, bool bfloat16, bool dependent_launch,
             Address stream);

}  // namespace ferrule
