// A linear layer for more than 16 rows on Hopper.
//
// A block takes tiles of `height` rows of x by WIDTH rows of the weight. Two threads copy slabs of
// them into a ring of stages, the weights without a wait, and each warpgroup multiplies 64 rows of
// x. With `splits`, a cluster of so many blocks shares out the slabs of one tile.
//
// The operands are of the output's type T, or both 8-bit codes, which are copied as pairs. Sums of
// fp8 keep only 14 bits. Over tens of thousands of columns, that still loses several times less
// than rounding x did, so no registers are spent on wider totals.
#include "matmul_ring.cuh"
#include "products.cuh"

namespace ferrule {
namespace {

using namespace tiled;

constexpr int TEAM_ROWS = 64, BAND = 8, PRODUCERS = 2, WIDEST_SPLIT = 160;

constexpr int most_threads(int width) {
  return (width <= 128 ? 4 : width <= 160 ? 3 : 2) * WARPGROUP + PRODUCERS * LANES;
}

// One split's sums for a band of rows.
template <int WIDTH>
struct Letter {
  float4 sums[WIDTH / 16][LANES];
  float squares[LANES];
};

// Each half of a warp's rows is a band. In it, a thread has one row, and one run of each group.
// The bands are dealt out among the splits, and each is finished by its owner.
template <typename T, typename Operand, int WIDTH>
struct Consumer : Worker<T, WIDTH> {
  using Base = Worker<T, WIDTH>;
  using Base::p, Base::split, Base::turn;
  static constexpr int LENGTH = RUN<WIDTH>, GROUP = 4 * LENGTH, GROUPS = WIDTH / GROUP;
  static constexpr bool SCALED = !std::is_same_v<T, Operand>;
  const int warp = uniform(threadIdx.x / LANES), lane = threadIdx.x % LANES;
  Tile tile;
  float sums[WIDTH / 2], squares[2];

  __device__ float& sum(int half, int i) {  // the thread's i-th output in that half
    return sums[i / 2 * 4 + half * 2 + i % 2];
  }
  __device__ bool shares() const { return WIDTH <= WIDEST_SPLIT && p.splits > 1; }
  __device__ bool norms() const { return !SCALED && p.norm; }
  __device__ int band(int half) const { return 2 * warp + half; }
  __device__ int bands() const { return min(p.height, p.rows - tile.row + BAND - 1) / BAND; }
  __device__ bool owns(int half) const {
    return band(half) < bands() && band(half) % p.splits == split;
  }
  __device__ int row(int half) const { return tile.row + band(half) * BAND + row_of(lane); }
  __device__ int feature() const { return tile.feature + quarter_of(lane) * LENGTH; }
  __device__ int live_groups(int half) const {
    return row(half) < p.rows ? unsigned(p.n - tile.feature) / GROUP : 0;
  }
  __device__ T* output(int half) const {
    return p.out + ((size_t(row(half)) * p.n + feature()) >> p.swiglu);
  }

  // The sums start from the residual, which so arrives together with the first inputs.
  __device__ void begin() {
    squares[0] = squares[1] = 0;
    if (!p.residual) {
      for (float& sum : sums) sum = 0;
      wait();
      return;
    }
    const T* from[] = {output(0), output(1)};
    const int wanted[] = {owns(0) ? live_groups(0) : 0, owns(1) ? live_groups(1) : 0};
    Words<LENGTH> added[2][GROUPS] = {};
    wait();
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
      const int half = i % 2, g = i / 2;
      if (g < wanted[half]) added[half][g] = Words<LENGTH>::at(from[half] + g * GROUP);
    }
#pragma unroll
    for (int i = 0; i < WIDTH / 4; i += 2) {
      for (int half = 0; half < 2; half++) {
        const float2 pair = unpack<T>(added[half][i / LENGTH].words[i % LENGTH / 2]);
        sum(half, i) = pair.x, sum(half, i + 1) = pair.y;
      }
    }
  }

  __device__ void add_squares(int first) {
    Words<8> chunks[4];
    for (int i = 0; i < 4; i++)
      chunks[i] = Words<8>::at(this->inputs() + (first ^ i / 2 * 64) + i % 2 * BAND * ROW_BYTES);
    for (int i = 0; i < 4; i++) squares[i % 2] += sum_of_squares(chunks[i]);
  }

  // Narrow products are too short to wait for, so those of two slabs overlap. That ties up a stage.
  __device__ void accumulate(Sum<Operand> (&sums)[WIDTH / 2]) {
    constexpr bool OVERLAPS = WIDTH < 128;
    // For the squares. Neighbouring rows start on different banks.
    int first_byte = (band(0) * BAND + row_of(lane)) * ROW_BYTES + lane % 8 * 16;
    asm volatile("" : "+r"(first_byte));  // or it is worked out again for each slab
    int previous = -1;
    pin(sums);
    this->for_each_slab([&](int) {
      const uint64_t x = describe(this->inputs() + warp / 4 * TEAM_ROWS * ROW_BYTES),
                     weights = describe(this->weights());
      turn().await(this->use);
      begin_products();
#pragma unroll
      for (int k = 0; k < SLAB / 16; k++) product<Operand>(sums, x + 2 * k, weights + 2 * k, true);
      commit_products();
      if (OVERLAPS) {
        await_products<1>();
        if (previous >= 0) this->barriers.turns[previous].release();
        previous = this->stage;
      }
      if (norms()) add_squares(first_byte);
      if (!OVERLAPS) await_products<0>(), turn().release();
    });
    await_products<0>(sums);
    if (OVERLAPS) this->barriers.turns[previous].release();
    if (norms()) squares[0] = sum_across(squares[0], 4), squares[1] = sum_across(squares[1], 4);
  }

  // The residual cannot join codes' sums until they are scaled, so it is only sent for at first.
  __device__ void multiply_codes() {
    constexpr int LINE = 128;
    const int columns = min(WIDTH, p.n - tile.feature), scale = lane * LINE / sizeof(float),
              added = quarter_of(lane) * LINE / sizeof(T);
    if (scale < columns) prefetch_to_l1(p.weight_scales + tile.feature + scale);
    wait();
    float x_scales[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      x_scales[half] = p.x_scales[min(row(half), p.rows - 1)], squares[half] = 0;
      if (p.residual && row(half) < p.rows && added < columns)
        prefetch_to_l2(p.out + (size_t(row(half)) * p.n + tile.feature + added));
    }
    Sum<Operand> unscaled[WIDTH / 2] = {};
    accumulate(unscaled);
#pragma unroll
    for (int i = 0; i < WIDTH / 2; i++) sums[i] = unscaled[i];
    if (p.weight_scales) {  // always, but the branch keeps the sums in their registers
#pragma unroll
      for (int i = 0; i < WIDTH / 4; i += 4) {
        const int first = i / LENGTH * GROUP + i % LENGTH;
        const auto scales = Vector<float, 4>::at(p.weight_scales + min(feature() + first, p.n - 4));
        for (int j = 0; j < 8; j++) sum(j / 4, i + j % 4) *= scales[j % 4] * x_scales[j / 4];
      }
    }
    if (p.residual) add_residual(0), add_residual(1);
  }

  __device__ void add_residual(int half) {
    const T* from = output(half);
    const int wanted = owns(half) ? live_groups(half) : 0;
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
      const auto added = g < wanted ? Words<LENGTH>::at(from + g * GROUP) : Words<LENGTH>{};
      for (int i = 0; i < LENGTH; i += 2) {
        const float2 pair = unpack<T>(added.words[i / 2]);
        sum(half, g * LENGTH + i) += pair.x, sum(half, g * LENGTH + i + 1) += pair.y;
      }
    }
  }

  // The inbox follows the ring, and has a letter about each band from each split but its owner.
  __device__ Letter<WIDTH>* letters(int half) const {
    return reinterpret_cast<Letter<WIDTH>*>(this->stage_at(p.stages)) +
           band(half) / p.splits * (p.splits - 1);
  }

  __device__ void send(int half) {
    const int owner = band(half) % p.splits;
    Letter<WIDTH>& letter = letters(half)[split - (split > owner)];
    const unsigned mailbox = address_in(owner, &this->barriers.mailbox);
    const unsigned to = address_in(owner, &letter.sums[0][lane]);
#pragma unroll
    for (int i = 0; i < WIDTH / 4; i += 4) {
      const float4 four = {sum(half, i), sum(half, i + 1), sum(half, i + 2), sum(half, i + 3)};
      post(to + i / 4 * sizeof(letter.sums[0]), four, mailbox);
    }
    post(address_in(owner, &letter.squares[lane]), squares[half], mailbox);
  }

  __device__ void receive(int half) {
    const Letter<WIDTH>* letter = letters(half);
    await_phase(&this->barriers.mailbox, 0);
#pragma unroll 1
    for (int source = 1; source < p.splits; source++, letter++) {
#pragma unroll
      for (int i = 0; i < WIDTH / 4; i += 4) {
        const float4 four = letter->sums[i / 4][lane];
        sum(half, i) += four.x, sum(half, i + 1) += four.y;
        sum(half, i + 2) += four.z, sum(half, i + 3) += four.w;
      }
      squares[half] += letter->squares[lane];
    }
  }

  __device__ void finish(int half) {
    const int groups = live_groups(half);
    T* out = output(half);
    if (shares()) receive(half);
    float y[GROUPS][LENGTH];
#pragma unroll
    for (int i = 0; i < WIDTH / 4; i++) y[i / LENGTH][i % LENGTH] = sum(half, i);
    if (norms()) {
      const float factor = rsqrtf(fmaf(squares[half], p.inverse_k, p.eps));
#pragma unroll
      for (int i = 0; i < WIDTH / 4; i++) y[i / LENGTH][i % LENGTH] *= factor;
    }
    if (p.bias) {
#pragma unroll
      for (int g = 0; g < GROUPS; g++) {
        const auto bias = Vector<T, LENGTH>::at(p.bias + feature() + (g < groups ? g * GROUP : 0));
        for (int i = 0; i < LENGTH; i++) y[g][i] += bias[i];
      }
    }
    if (p.swiglu) {
#pragma unroll
      for (int g = 0; g < GROUPS; g++) {
        for (int i = 0; i < LENGTH / 2; i++) y[g][i] = gated(y[g][2 * i], y[g][2 * i + 1]);
        store_if<LENGTH / 2>(g < groups, out + g * GROUP / 2, y[g]);
      }
    } else {
#pragma unroll
      for (int g = 0; g < GROUPS; g++) store_if<LENGTH>(g < groups, out + g * GROUP, y[g]);
    }
  }

  __device__ void run() {
    this->for_each_tile([&](Tile next) {
      tile = next;
      if (shares() && threadIdx.x == 0) {
        const int own_bands = (bands() - split + p.splits - 1) / p.splits;
        expect_bytes(&this->barriers.mailbox, own_bands * (p.splits - 1) * sizeof(Letter<WIDTH>));
      }
      if (shares()) await_cluster();
      if constexpr (SCALED) multiply_codes();
      else begin(), accumulate(sums);
#pragma unroll
      for (int half = 0; half < 2; half++)
        if (shares() && band(half) < bands() && !owns(half)) send(half);
#pragma unroll
      for (int half = 0; half < 2; half++)
        if (owns(half)) finish(half);
    });
  }
};

template <typename T, typename Operand, int WIDTH>
__global__ void __launch_bounds__(most_threads(WIDTH))
    many_rows(const __grid_constant__ Problem<T> p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ Barriers barriers;
  const int warp = uniform(threadIdx.x / LANES), consumers = blockDim.x / LANES - PRODUCERS;
  if (warp >= consumers) {
    if (elected()) prefetch(warp == consumers ? p.weight : p.x);
  } else if (warp < 4 && elected()) {
#pragma unroll
    for (int i = 0; i < MAX_STAGES / 4; i++)
      barriers.turns[4 * i + warp].init(PRODUCERS, consumers);
    if (warp == 0) cuda::ptx::mbarrier_init(&barriers.mailbox, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  Worker<T, WIDTH> worker{p, *uniform(&barriers)};
  __syncthreads();
  if (p.splits > 1) join_cluster();
  if (warp < consumers) {
    Consumer<T, Operand, WIDTH>{worker}.run();
  } else if (elected()) {
    warp == consumers ? worker.copy_weights() : worker.copy_inputs();
  }
#else
  __trap();
#endif
}

template <typename T, typename Operand, int WIDTH>
void run(Problem<T> p, Address x, Address weight, Launch launch) {
  const int teams = (p.height + TEAM_ROWS - 1) / TEAM_ROWS, splits = p.splits.value;
  launch.warps = 4 * teams + PRODUCERS;
  if (launch.warps * LANES > most_threads(WIDTH) || (WIDTH > WIDEST_SPLIT && splits > 1))
    throw std::runtime_error("matmul: the tile is too large");
  const int letters = (p.height / BAND + splits - 1) / splits * (splits - 1);
  // A team reads 64 rows, even where fewer were copied.
  const int overhang = (teams * TEAM_ROWS - p.height - WIDTH) * ROW_BYTES;
  launch.shared_bytes = p.stages * (p.height + WIDTH) * ROW_BYTES + 1024 +
                        std::max<int>(letters * sizeof(Letter<WIDTH>), overhang);
  p.x = tensor_map(x, p.rows, p.slabs * SLAB, p.height);
  p.weight = weight_map(weight, p.n, p.slabs * SLAB, RUN<WIDTH>, WIDTH);
  launch(many_rows<T, Operand, WIDTH>, p);
}

// The arguments of both entry points, with `k` in pairs of bytes.
struct Call {
  Address x, x_scales, weight, weight_scales, bias, out;
  int rows, n, k;
  bool norm, swiglu, residual;
  float eps;
  int height, width, splits, stages, blocks;
  bool dependent_launch;
  Address stream;

  template <typename T, typename Operand, int... WIDTHS>
  void run_one_of() const {
    const bool divides = n % 32 == 0 && k % SLAB == 0 && height % BAND == 0;
    if (!divides || splits > k / SLAB || stages > MAX_STAGES ||
        (norm && !std::is_same_v<Operand, BFloat16>) || (residual && (norm || swiglu))) {
      throw std::runtime_error("matmul: the shape is not supported");
    }
    const int down = (rows + height - 1) / height, across = (n + width - 1) / width;
    const dim3 grid(splits, splits > 1 ? down * across : std::min(down * across, blocks));
    const Divisor stripe_tiles = STRIPE * across, last_stripe = std::max(1, down % STRIPE);
    const bool read_once = down <= 2;  // or twice, but at the same time
    const Problem<T> p = {{},
                          {},
                          (const T*)bias,
                          (T*)out,
                          rows,
                          n,
                          k / SLAB,
                          height,
                          stages,
                          down * across,
                          splits,
                          stripe_tiles,
                          last_stripe,
                          eps,
                          1.f / k,
                          norm,
                          swiglu,
                          residual,
                          read_once,
                          (const float*)x_scales,
                          (const float*)weight_scales};
    const Launch launch = {grid, 0, 0, dependent_launch, stream, unsigned(splits)};
    if (!((width == WIDTHS && (run<T, Operand, WIDTHS>(p, x, weight, launch), true)) || ...))
      throw std::runtime_error("matmul: no kernel has this width");
  }
};

}  // namespace

void matmul(Address x, Address weight, Address bias, Address out, int rows, int n, int k, bool norm,
            bool swiglu, bool residual, float eps, int height, int width, int splits, int stages,
            int blocks, bool bfloat16, bool dependent_launch, Address stream) {
  const Call call = {x,      0,      weight,           0,        bias, out,    rows,  n,
                     k,      norm,   swiglu,           residual, eps,  height, width, splits,
                     stages, blocks, dependent_launch, stream};
  auto typed = [&](auto zero) {
    using T = decltype(zero);
    call.run_one_of<T, T, 32, 48, 64, 96, 112, 128, 160, 192, 256>();
  };
  bfloat16 ? typed(BFloat16{}) : typed(Float16{});
}

void quantised_matmul(Address x, Address x_scales, Address weight, Address scales, Address bias,
                      Address out, const std::string& codes, int rows, int n, int k, bool swiglu,
                      bool residual, int height, int width, int splits, int stages, int blocks,
                      bool bfloat16, bool dependent_launch, Address stream) {
  const Call call = {x,      x_scales, weight,           scales,   bias, out,    rows,  n,
                     k / 2,  false,    swiglu,           residual, 0,    height, width, splits,
                     stages, blocks,   dependent_launch, stream};
  auto typed = [&](auto zero) {
    with_codes<Fp8, Int8>(codes, [&](auto operand) {
      call.run_one_of<decltype(zero), decltype(operand), 32, 48, 64, 96, 112, 128, 256>();
    });
  };
  bfloat16 ? typed(BFloat16{}) : typed(Float16{});
}

}  // namespace ferrule
