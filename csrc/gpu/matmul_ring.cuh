// How the blocks of matmul.cu share out a product, and how its operands reach shared memory.
#pragma once
#include "hopper.cuh"

namespace ferrule::tiled {

constexpr int MAX_STAGES = 16, ROW_BYTES = 2 * SLAB;
constexpr int STRIPE = 16;  // tiles down

// The weight's rows are shuffled on the way in, so that a thread's sums are runs of so many
// adjacent outputs. Four runs side by side are a group.
template <int WIDTH>
constexpr int RUN = WIDTH >= 128 && WIDTH % 32 == 0 ? 8 : 4;

inline CUtensorMap weight_map(Address weight, size_t n, size_t k, unsigned run, unsigned width) {
  return tensor_map(weight, {{k, 1, SLAB},
                             {2, k, 2},
                             {4, run * k, 4},
                             {run / 2, 2 * k, run / 2},
                             {n / (4 * run), 4 * run * k, width / (4 * run)}});
}

// Divides by multiplying, since a lone warp takes a tenth of a microsecond over a division.
struct Divisor {
  int value, shift = 0;
  unsigned inverse;

  Divisor(int value) : value(value) {
    while (1 << shift < value) shift++;
    inverse = ((1ull << 31 << shift) + value - 1) / value;
  }
  __device__ operator int() const { return value; }
  friend __device__ int operator/(int n, Divisor d) {
    return __umulhi(2 * n, d.inverse) >> d.shift;
  }
  friend __device__ int operator%(int n, Divisor d) { return n - n / d * d.value; }
};

template <typename T>
struct Problem {
  CUtensorMap x, weight;
  const T* bias;
  T* out;
  int rows, n, slabs, height, stages, tiles;
  Divisor splits, stripe_tiles, last_stripe;  // the last is how many tiles down a partial one has
  float eps, inverse_k;
  bool norm, swiglu, residual, read_once;
  const float *x_scales, *weight_scales;  // of each row, if the operands are codes
};

struct Barriers {
  Handover turns[MAX_STAGES];
  uint64_t mailbox;  // counts the bytes of letters
};

struct Tile {
  int row, feature;
};

// What producers and consumers both know: the block's share of the work, and the ring.
template <typename T, int WIDTH>
struct Worker {
  const Problem<T>& p;
  Barriers& barriers;
  char* const ring = uniform(&shared_as<char>());
  const int split = blockIdx.x, first_slab = p.slabs * split / p.splits,
            end_slab = uniform(p.slabs * (split + 1) / p.splits);
  int stage = 0, use = 0;

  __device__ Handover& turn() const { return barriers.turns[stage]; }
  __device__ char* stage_at(int index) const {
    return ring + index * (p.height + WIDTH) * ROW_BYTES;
  }
  __device__ char* inputs() const { return stage_at(stage); }
  __device__ char* weights() const { return inputs() + p.height * ROW_BYTES; }

  // Down a stripe and then across, so that the tiles in progress share their reads in L2.
  template <typename Work>
  __device__ void for_each_tile(Work work) const {
#pragma unroll 1
    for (int index = blockIdx.y; index < p.tiles; index += gridDim.y) {
      const int within = index % p.stripe_tiles, top = index / p.stripe_tiles * STRIPE;
      const bool whole = index - within + p.stripe_tiles <= p.tiles;
      const int down = whole ? within % STRIPE : within % p.last_stripe;
      const int across = whole ? within / STRIPE : within / p.last_stripe;
      work(Tile{(top + down) * p.height, across * WIDTH});
    }
  }

  template <typename Work>
  __device__ void for_each_slab(Work work) {
    int slab = first_slab;
#pragma unroll 1
    do {  // a path around the loop would make the assembler serialise float16's products
      work(slab * SLAB);
      if (++stage == p.stages) stage = 0, use++;
    } while (++slab < end_slab);
  }

  __device__ void copy_weights() {
    const uint64_t policy = eviction_policy(p.read_once);
    for_each_tile([&](Tile tile) {
      for_each_slab([&](int column) {
        turn().begin_filling(use, WIDTH * ROW_BYTES);
        turn().copy_5d(weights(), p.weight, tile.feature / (4 * RUN<WIDTH>), column, policy);
      });
    });
  }

  __device__ void copy_inputs() {
    for_each_tile([&](Tile tile) {
      if (p.bias) prefetch(p.bias + tile.feature, min(WIDTH, p.n - tile.feature) * sizeof(T));
      wait();
      release_if(true);  // never sooner: lora.cu reads x on the strength of it
      for_each_slab([&](int column) {
        turn().begin_filling(use, p.height * ROW_BYTES);
        turn().copy(inputs(), p.x, tile.row, column);
      });
    });
  }
};

}  // namespace ferrule::tiled
