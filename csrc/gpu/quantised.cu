// A quantised linear layer for up to 16 rows. As in linear.cu, weights go straight to registers.
// But here they are the matrix instruction's left operand, so that a lane's sums are of the rows
// that it has widened, and one scale and zero serve for both.
#include "codes.cuh"

namespace ferrule {
namespace {

constexpr int MAX_ROWS = 16, MAX_THREADS = 512, TILE = 16, STEP = 128, CHUNKS = STEP / 32;

template <typename T>
struct Problem {
  const T *x, *norm_weight, *bias;
  const char* weight;
  const unsigned* scales;
  T* out;
  int rows, n, k, group_shift, release;
  unsigned zero_mask;  // the part of a scale's word that is its zero
  float usual_zero, eps;
  bool swiglu, residual;
};

// A lane's part of one step of a tile: a quarter of each of two adjacent rows.
template <typename T, typename Codes>
struct Fragment {
  static constexpr int BITS = Widener<T, Codes>::BITS, RUN = 128 / BITS, LOADS = STEP / 4 / RUN;
  uint4 codes[2][LOADS];
  uint2 scales;

  // Where the lane's index-th eight columns lie in the step.
  static __device__ int column(int index) {
    return (index * 8 / RUN * 4 + quarter_of(threadIdx.x % LANES)) * RUN + index * 8 % RUN;
  }

  static __device__ const char* address(const Problem<T>& p, unsigned feature, unsigned column) {
    return p.weight + (size_t(feature) * p.k + column) / (8 / BITS);
  }
  static __device__ const unsigned* scale_of(const Problem<T>& p, unsigned feature, unsigned step) {
    return p.scales + ((step >> p.group_shift) * p.n + feature);
  }

  __device__ void load(const Problem<T>& p, int feature, int step) {
    const char* from = address(p, feature, step + column(0));
    for (int r = 0; r < 2; r++)
      for (int i = 0; i < LOADS; i++)
        codes[r][i] = load_streaming(from + unsigned(r * p.k) / (8 / BITS) + 64 * i);
    scales = *reinterpret_cast<const uint2*>(scale_of(p, feature, step));
  }

  // Adds to sums[g][2 * r + i] the lane's row r times row 2 * quarter + i of x's group g.
  template <int GROUPS>
  __device__ void add_product(const Problem<T>& p, const Words<8> (&x)[GROUPS][CHUNKS],
                              float (&sums)[GROUPS][4]) const {
    const unsigned words[] = {scales.x, scales.y};
    const Widener<T, Codes> upper(int8_t(words[0] & p.zero_mask) + p.usual_zero),
        lower(int8_t(words[1] & p.zero_mask) + p.usual_zero);
    float unscaled[GROUPS][4] = {};
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
      const uint4 wide[] = {upper(codes[0], c), lower(codes[1], c)};
      for (int g = 0; g < GROUPS; g++)
        multiply<T>(unscaled[g], wide, reinterpret_cast<const uint4&>(x[g][c]));
    }
    for (int g = 0; g < GROUPS; g++)
      for (int i = 0; i < 4; i++)
        sums[g][i] += unscaled[g][i] * __uint_as_float(words[i / 2] & ~p.zero_mask);
  }
};

template <int TILES, int GROUPS>
struct Partial {
  float4 sums[GROUPS * TILES][LANES];
  float squares[GROUPS * ROWS];
};

// A block takes TILES * TILE rows of the weight, and GROUPS * ROWS of x. Its warps share out the
// columns, DEPTH steps to each in a round. Only one step of x, which is larger, is held at a time.
template <typename T, typename Codes, int TILES, int DEPTH, int GROUPS>
__global__ void __launch_bounds__(MAX_THREADS) few_rows(Problem<T> p) {
  using Weights = Fragment<T, Codes>;
  extern __shared__ float4 shared[];
  auto* partials = reinterpret_cast<Partial<TILES, GROUPS>*>(shared);  // one for each warp

  release_if(p.release == AT_START);
  const int warp = uniform(threadIdx.x / LANES), warps = blockDim.x / LANES,
            lane = threadIdx.x % LANES;
  const int row = row_of(lane), quarter = quarter_of(lane), first = blockIdx.x * TILES * TILE;
  const int stride = warps * DEPTH * STEP, start = warp * DEPTH * STEP;
  const bool norm = std::is_same_v<T, BFloat16> && p.norm_weight;

  Weights weights[DEPTH][TILES];
  Words<8> inputs[GROUPS][CHUNKS];
  Words<4> gains[DEPTH];
  auto load_round = [&](int round) {
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      const int step = round + d * STEP;
      for (int t = 0; t < TILES; t++) weights[d][t].load(p, first + t * TILE + 2 * row, step);
      // The lanes of a quarter need the same part of the norm's weight, so they share it out.
      if (norm)
        gains[d] = Words<4>::at(p.norm_weight + (step + Weights::column(row / 2) + row % 2 * 4));
    }
  };
  auto load_inputs = [&](int step) {
    for (int g = 0; g < GROUPS; g++) {
      const T* x = p.x + (min(g * ROWS + row, p.rows - 1) * p.k + step + Weights::column(0));
      for (int c = 0; c < CHUNKS; c++)
        inputs[g][c] = Words<8>::at(x + (Weights::column(c) - Weights::column(0)));
    }
  };

  load_round(start);
#pragma unroll 1
  for (int step = stride + threadIdx.x / 8 * STEP; step < p.k; step += blockDim.x / 8 * STEP)
    if (lane % 8 < 2 * TILES) prefetch_to_l2(Weights::scale_of(p, first + lane % 8 * 8, step));
  // At the end, each of the first warps finishes one tile for one group.
  const int token = warp / TILES * ROWS + 2 * quarter,
            feature = first + warp % TILES * TILE + 2 * row;
  auto finishes = [&](int i) { return warp < GROUPS * TILES && token + i < p.rows; };
  auto place = [&](int i) { return (token + i) * p.n + feature; };
  Words<2> bias = {}, residuals[2] = {};
  if (p.bias) bias = Words<2>::at(p.bias + feature);
  wait();
  release_if(p.release == AFTER_WAIT);

  load_inputs(start);
  for (int i = 0; i < 2; i++)
    if (p.residual && finishes(i)) residuals[i] = Words<2>::at(p.out + place(i));
  float sums[TILES][GROUPS][4] = {}, squares[GROUPS] = {};
  auto weigh_inputs = [&](int d) {
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
      for (int g = 0; g < GROUPS; g++) squares[g] += sum_of_squares(inputs[g][c]);
      for (int i = 0; i < 4; i++) {
        const unsigned gain =
            __shfl_sync(~0u, gains[d].words[i % 2], (2 * c + i / 2) * 4 + quarter);
        for (int g = 0; g < GROUPS; g++)
          inputs[g][c].words[i] = times<T>(inputs[g][c].words[i], gain);
      }
    }
  };
  // Loads that cross the loop's end can only be awaited together, so a round's all start at once.
#pragma unroll 1
  for (int round = start;;) {
    release_if(round + stride >= p.k && p.release == AFTER_LOOP);
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      if (d > 0) load_inputs(round + d * STEP);
      if (norm) weigh_inputs(d);
#pragma unroll
      for (int t = 0; t < TILES; t++) weights[d][t].add_product(p, inputs, sums[t]);
    }
    if ((round += stride) >= p.k) break;
    load_round(round), load_inputs(round);
  }

#pragma unroll
  for (int g = 0; g < GROUPS; g++) {
#pragma unroll
    for (int t = 0; t < TILES; t++) {
      const float* four = sums[t][g];
      partials[warp].sums[g * TILES + t][lane] = {four[0], four[1], four[2], four[3]};
    }
    const float whole = sum_across(squares[g], 4);
    if (quarter == 0) partials[warp].squares[g * ROWS + row] = whole;
  }
  __syncthreads();
  if (!finishes(0)) return;

  float y[2][2] = {}, total[2] = {};
#pragma unroll 4
  for (int other = 0; other < warps; other++) {
    const float4 four = partials[other].sums[warp][lane];
    y[0][0] += four.x, y[1][0] += four.y, y[0][1] += four.z, y[1][1] += four.w;
    for (int i = 0; i < 2; i++) total[i] += partials[other].squares[token + i];
  }
#pragma unroll
  for (int i = 0; i < 2 && finishes(i); i++) {
    const float factor = norm ? rsqrtf(__fdividef(total[i], p.k) + p.eps) : 1;
    const float2 b = unpack<T>(bias.words[0]), r = unpack<T>(residuals[i].words[0]);
    const float pair[] = {y[i][0] * factor + b.x + r.x, y[i][1] * factor + b.y + r.y};
    if (p.swiglu) p.out[place(i) / 2] = T(gated(pair[0], pair[1]));
    else store_if<2>(true, p.out + place(i), pair);
  }
}

template <typename Codes, int TILES, int DEPTH, int GROUPS, typename T>
void run(const Problem<T>& p, Launch launch) {
  const bool divides = p.n % (TILES * TILE) == 0 && p.k % (DEPTH * STEP) == 0;
  if (!divides || launch.warps < GROUPS * TILES || launch.warps * DEPTH * STEP > p.k) {
    throw std::runtime_error("quantised_linear: the tile does not fit the shape");
  }
  launch.grid = dim3(p.n / (TILES * TILE));
  launch.shared_bytes = launch.warps * sizeof(Partial<TILES, GROUPS>);
  launch(few_rows<T, Codes, TILES, DEPTH, GROUPS>, p);
}

template <typename Codes, int GROUPS, typename T>
void run_one_of(int tiles, int depth, const Problem<T>& p, const Launch& launch) {
  if (tiles == 1 && depth == 1) return run<Codes, 1, 1, GROUPS>(p, launch);
  if (tiles == 1 && depth == 2) return run<Codes, 1, 2, GROUPS>(p, launch);
  if (tiles == 2 && depth == 1) return run<Codes, 2, 1, GROUPS>(p, launch);
  if constexpr (GROUPS == 1)  // or the registers would run out
    if (tiles == 2 && depth == 2) return run<Codes, 2, 2, GROUPS>(p, launch);
  throw std::runtime_error("quantised_linear: no kernel has these tiles and this depth");
}

}  // namespace

void quantised_linear(Address x, Address norm_weight, Address weight, Address scales, Address bias,
                      Address out, const std::string& codes, int group, bool zeros, int rows, int n,
                      int k, bool swiglu, bool residual, float eps, int tiles, int depth, int warps,
                      int release, bool bfloat16, bool dependent_launch, Address stream) {
  if (rows > MAX_ROWS || (swiglu && residual) || warps * LANES > MAX_THREADS || group % STEP ||
      (group & (group - 1)) || (norm_weight && !bfloat16)) {
    throw std::runtime_error("quantised_linear: the shape is not supported");
  }
  auto typed = [&](auto zero) {
    using T = decltype(zero);
    const Problem<T> p = {(const T*)x,
                          (const T*)norm_weight,
                          (const T*)bias,
                          (const char*)weight,
                          (const unsigned*)scales,
                          (T*)out,
                          rows,
                          n,
                          k,
                          group ? __builtin_ctz(group) : 31,
                          release,
                          zeros ? 0xffu : 0,
                          codes == "int4" && !zeros ? 8.f : 0,
                          eps,
                          swiglu,
                          residual};
    const Launch launch = {{}, warps, 0, dependent_launch, stream};
    with_codes<Fp8, Int8, Int4>(codes, [&](auto kind) {
      using Codes = decltype(kind);
      rows <= ROWS ? run_one_of<Codes, 1>(tiles, depth, p, launch)
                   : run_one_of<Codes, 2>(tiles, depth, p, launch);
    });
  };
  bfloat16 ? typed(BFloat16{}) : typed(Float16{});
}

}  // namespace ferrule
