// A linear layer for up to 16 rows. Weights go from memory straight into the matrix instruction's
// registers, and the first of them before the wait; Triton would stage them in shared memory.
#include "device.cuh"

namespace ferrule {
namespace {

constexpr int MAX_ROWS = 16, MAX_THREADS = 512, STEP = 32;

template <typename T>
struct Problem {
  const T *x, *weight, *bias;
  T* out;
  int rows, n, k, release, prefetch_bytes;
  bool norm, swiglu, residual;
  float eps;
};

// A block takes TILES * ROWS rows of the weight, and GROUPS * ROWS of x. Its warps share out the
// columns, and each keeps DEPTH steps of them in flight.
template <typename T, int TILES, int DEPTH, int GROUPS>
__global__ void __launch_bounds__(MAX_THREADS) few_rows(Problem<T> p) {
  struct Partial {
    float sums[GROUPS * TILES][SUMS][LANES];
    float squares[GROUPS][ROWS];
  };
  extern __shared__ float shared[];
  Partial* partials = reinterpret_cast<Partial*>(shared);  // one for each warp

  release_if(p.release == AT_START);
  const int warp = threadIdx.x / LANES, warps = blockDim.x / LANES, lane = threadIdx.x % LANES;
  const int row = row_of(lane), quarter = quarter_of(lane), first = blockIdx.x * TILES * ROWS;
  const int stride = warps * DEPTH * STEP;
  const int start = warp * DEPTH * STEP + quarter * 8;

  uint4 weights[DEPTH][TILES], inputs[DEPTH][GROUPS];
  const T* weight = p.weight + size_t(first + row) * p.k;
  auto load_weights = [&](int d, int column) {
    for (int t = 0; t < TILES; t++)
      weights[d][t] = load_streaming(weight + (t * ROWS * p.k + column) + d * STEP);
  };
  auto load_inputs = [&](int d, int column) {
    for (int g = 0; g < GROUPS; g++) {
      const T* x = p.x + (min(g * ROWS + row, p.rows - 1) * p.k + column);
      inputs[d][g] = *reinterpret_cast<const uint4*>(x + d * STEP);
    }
  };

#pragma unroll
  for (int d = 0; d < DEPTH; d++) load_weights(d, start);
  const int ahead = min(p.prefetch_bytes, (p.k - stride) * int(sizeof(T)));
  if (ahead > 0 && threadIdx.x < TILES * ROWS)
    prefetch(p.weight + size_t(first + threadIdx.x) * p.k + stride, ahead);
  // At the end, each of the first warps finishes one tile for one group.
  const int token = warp / TILES * ROWS + row,
            feature = first + warp % TILES * ROWS + quarter * SUMS;
  const bool finishes = warp < GROUPS * TILES && token < p.rows;
  float added[SUMS] = {};
  auto add = [&](const T* values) {
#pragma unroll
    for (int i = 0; i < SUMS; i += 2) {
      const auto pair = Vector<T, 2>::at(values + i);
      added[i] += pair[0], added[i + 1] += pair[1];
    }
  };
  if (finishes && p.bias) add(p.bias + feature);
  wait();
  release_if(p.release == AFTER_WAIT);

#pragma unroll
  for (int d = 0; d < DEPTH; d++) load_inputs(d, start);
  const size_t place = size_t(token) * p.n + feature;
  if (finishes && p.residual) add(p.out + place);
  // The diagonal of x times its transpose has each row's sum of squares.
  float sums[TILES][4] = {}, gram[GROUPS][4] = {};
  auto consume = [&](int d) {
    for (int g = 0; g < GROUPS; g++) multiply<T>(gram[g], inputs[d], inputs[d][g]);
    for (int t = 0; t < TILES; t++) multiply<T>(sums[t], inputs[d], weights[d][t]);
  };
#pragma unroll 1
  for (int column = start + stride; column < p.k; column += stride) {
#pragma unroll
    for (int d = 0; d < DEPTH; d++) consume(d), load_weights(d, column), load_inputs(d, column);
  }
  release_if(p.release == AFTER_LOOP);
#pragma unroll
  for (int d = 0; d < DEPTH; d++) consume(d);

#pragma unroll
  for (int g = 0; g < GROUPS; g++) {
#pragma unroll
    for (int i = 0; i < SUMS; i++) {
#pragma unroll
      for (int t = 0; t < TILES; t++)
        partials[warp].sums[g * TILES + t][i][lane] = sums[t][g * SUMS + i];
      if (quarter * SUMS + i == row) partials[warp].squares[g][row] = gram[g][g * SUMS + i];
    }
  }
  __syncthreads();
  if (!finishes) return;

  float y[SUMS] = {}, squares = 0;
#pragma unroll 4
  for (int other = 0; other < warps; other++) {
    for (int i = 0; i < SUMS; i++) y[i] += partials[other].sums[warp][i][lane];
    squares += partials[other].squares[warp / TILES][row];
  }
  const float factor = p.norm ? rsqrtf(__fdividef(squares, p.k) + p.eps) : 1;
#pragma unroll
  for (int i = 0; i < SUMS; i += 2) {
    const float a = y[i] * factor + added[i], b = y[i + 1] * factor + added[i + 1];
    if (p.swiglu) p.out[(place + i) / 2] = T(gated(a, b));
    else *reinterpret_cast<Vector<T, 2>*>(p.out + place + i) = {T(a), T(b)};
  }
}

template <typename T, int TILES, int DEPTH>
void run(const Problem<T>& p, Launch launch) {
  const int groups = (p.rows + ROWS - 1) / ROWS;
  const bool divides = p.n % (TILES * ROWS) == 0 && p.k % (DEPTH * STEP) == 0;
  if (!divides || launch.warps < groups * TILES || launch.warps * DEPTH * STEP > p.k) {
    throw std::runtime_error("linear: the tile does not fit the shape");
  }
  launch.grid = dim3(p.n / (TILES * ROWS));
  launch.shared_bytes = launch.warps * groups * (TILES * SUMS * LANES + ROWS) * sizeof(float);
  launch(groups == 1 ? few_rows<T, TILES, DEPTH, 1> : few_rows<T, TILES, DEPTH, MAX_ROWS / ROWS>,
         p);
}

}  // namespace

int architecture() {
  GPU(FuncAttributes) attributes;
  check(GPU(FuncGetAttributes)(&attributes,
                               reinterpret_cast<const void*>(few_rows<BFloat16, 1, 2, 1>)));
  return attributes.ptxVersion;
}

void linear(Address x, Address weight, Address bias, Address out, int rows, int n, int k, bool norm,
            bool swiglu, bool residual, float eps, int tiles, int depth, int warps, int release,
            int prefetch_bytes, bool bfloat16, bool dependent_launch, Address stream) {
  if (rows > MAX_ROWS || (swiglu && residual) || warps * LANES > MAX_THREADS) {
    throw std::runtime_error("linear: the shape is not supported");
  }
  auto typed = [&](auto zero) {
    using T = decltype(zero);
    const Problem<T> p = {(const T*)x, (const T*)weight, (const T*)bias, (T*)out, rows,     n,  k,
                          release,     prefetch_bytes,   norm,           swiglu,  residual, eps};
    const Launch launch = {{}, warps, 0, dependent_launch, stream};
    if (tiles == 1 && depth == 2) return run<T, 1, 2>(p, launch);
    if (tiles == 1 && depth == 8) return run<T, 1, 8>(p, launch);
    if (tiles == 2 && depth == 2) return run<T, 2, 2>(p, launch);
    if (tiles == 2 && depth == 4) return run<T, 2, 4>(p, launch);
    if (tiles == 4 && depth == 2) return run<T, 4, 2>(p, launch);
    if (tiles == 4 && depth == 4) return run<T, 4, 4>(p, launch);
    if (tiles == 6 && depth == 2) return run<T, 6, 2>(p, launch);
    throw std::runtime_error("linear: no kernel has these tiles and this depth");
  };
  bfloat16 ? typed(BFloat16{}) : typed(Float16{});
}

}  // namespace ferrule
