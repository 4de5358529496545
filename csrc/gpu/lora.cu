// LoRA's two products in a small step, for groups of up to ROWS tokens that share a slot. Weights
// go straight into the matrix instruction's registers before the wait. The blocks are small enough
// to sit beside one of matmul.cu, so the next layer can fill its ring while they run.
//
// The tensors are those of ferrule_gpu/kernels/lora.py, but for two: `inner` is
// [groups, tiles of RANKS, splits, ROWS, RANKS], and `squares` is [groups, splits, ROWS].
// Only bfloat16 has squares.
#include "device.cuh"

namespace ferrule {
namespace {

constexpr int RANKS = 16, STRETCH = 256;
constexpr int DOWN_WARPS = 8, DEPTH = 4, STEP = 32, PASS = DOWN_WARPS * DEPTH * STEP;
constexpr int UP_COLUMNS = 64;
// Eight warps of each kernel fit beside the six of a narrow ring.
constexpr int DOWN_REGISTERS = 80, UP_REGISTERS = 96;

__host__ __device__ constexpr int cdiv(int a, int b) { return (a + b - 1) / b; }

__device__ void operator+=(float4& a, float4 b) { a.x += b.x, a.y += b.y, a.z += b.z, a.w += b.w; }

struct Group {
  const int* tokens;
  int slot, size;  // a spare group has no tokens

  __device__ int token(int i) const { return tokens[min(i, size - 1)]; }
};

struct Adapters {
  const int *order, *starts;
  int slots, reach;  // the last groups have no adapter, and reach so far in `order`

  __device__ Group group(int index) const {
    const int lane = threadIdx.x % LANES;
#pragma unroll 1
    for (int first = 0; first <= slots; first += LANES) {
      const int slot = first + lane, start = starts[min(slot, slots)];
      const int end = slot < slots ? starts[slot + 1] : slot == slots ? reach : 0;
      const int count = cdiv(max(end - start, 0), ROWS);
      int through = count;
      for (int distance = 1; distance < LANES; distance *= 2) {
        const int before = __shfl_up_sync(~0u, through, distance);
        if (lane >= distance) through += before;
      }
      if (const unsigned later = __ballot_sync(~0u, index < through)) {
        const int owner = __ffs(later) - 1;
        const int place = __shfl_sync(~0u, start + (index - through + count) * ROWS, owner);
        return {order + place, first + owner, min(__shfl_sync(~0u, end, owner) - place, ROWS)};
      }
      index -= __shfl_sync(~0u, through, LANES - 1);
    }
    return {order, slots, 0};
  }
};

// For a block that has no work. One of them must wait all the same.
__device__ void idle() {
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait();
}

template <typename T>
struct Down {
  const T *x, *down;
  const int* ranks;
  float *inner, *squares;
  Adapters adapters;
  int k, rank, passes;  // a split has so many
  bool ahead;           // x was complete before this kernel could start
};

// The grid is (splits, tiles of ranks, groups).
template <typename T>
__global__ void __maxnreg__(DOWN_REGISTERS) project_down(Down<T> p) {
  __shared__ float4 partial_sums[DOWN_WARPS][LANES];
  __shared__ float partial_squares[DOWN_WARPS][ROWS];

  release_if(true);
  const int warp = uniform(threadIdx.x / LANES), lane = threadIdx.x % LANES;
  const int row = row_of(lane), quarter = quarter_of(lane), first = blockIdx.y * RANKS;
  const Group group = p.adapters.group(blockIdx.z);
  if (!group.size) return idle();
  const int token = group.token(row), ranks = p.ranks[group.slot] - first;
  if (ranks <= 0) return idle();
  const T* x = p.x + (token * p.k + quarter * 8);
  const T* down = p.down + ((size_t(group.slot) * p.rank + first) * p.k + quarter * 8);
  const int start = blockIdx.x * p.passes * PASS, end = min(start + p.passes * PASS, p.k);

  float sums[4] = {}, squares = 0;
#pragma unroll 1
  for (int column = start + warp * DEPTH * STEP; column < end; column += PASS) {
    uint4 weights[DEPTH][2], inputs[DEPTH];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const T* from = down + (min(half * ROWS + row, ranks - 1) * p.k + column);
      for (int d = 0; d < DEPTH; d++)  // the assembler would move load_streaming past the wait
        weights[d][half] = __ldcs(reinterpret_cast<const uint4*>(from + d * STEP));
    }
    if (!p.ahead) wait();
#pragma unroll
    for (int d = 0; d < DEPTH; d++)  // past L1, which may hold what x was before
      inputs[d] = __ldcg(reinterpret_cast<const uint4*>(x + column + d * STEP));
    for (const uint4 four : inputs) squares += sum_of_squares({four.x, four.y, four.z, four.w});
#pragma unroll
    for (int d = 0; d < DEPTH; d++) multiply<T>(sums, weights[d], inputs[d]);
  }
  partial_squares[warp][row] = sum_across(squares, 4);
  partial_sums[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  if (warp) return;

  float4 total = {};
  squares = 0;
#pragma unroll
  for (int other = 0; other < DOWN_WARPS; other++) {
    total += partial_sums[other][lane];
    squares += partial_squares[other][row];
  }
  const int tile = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  float* inner = p.inner + (tile * ROWS + quarter * SUMS) * RANKS + row;
  if (row >= ranks) total.x = total.y = 0;
  if (ROWS + row >= ranks) total.z = total.w = 0;
  wait();
  inner[0] = total.x, inner[RANKS] = total.y, inner[ROWS] = total.z, inner[RANKS + ROWS] = total.w;
  if (p.squares && first + quarter == 0)
    p.squares[(blockIdx.z * gridDim.x + blockIdx.x) * ROWS + row] = squares;
}

template <typename T>
struct Up {
  const T *product, *up;
  const int2* spans;
  T* out;
  const float *inner, *squares;
  Adapters adapters;
  int n, rank, splits, rounds;
  float inverse_k, eps, scale;
  bool gelu, residual;
};

// A warp takes `rounds` of UP_COLUMNS outputs for one group. A lane gives four ranks of eight
// columns, and of the token of its row. It is left with those columns for SUMS tokens.
template <typename T, int HALVES>
struct Raiser {
  const Up<T>& p;
  const int slot, lane = threadIdx.x % LANES, width = HALVES * p.n;
  const T* const up = p.up + size_t(slot) * p.rank * width;
  int firsts[HALVES], counts[HALVES];  // of the ranks that are not zero in these columns
  Words<8> weights[HALVES][4];
  float sums[HALVES][4][4];

  struct Inner {
    uint2 halves[HALVES];
  };

  __device__ const T* weights_at(int h, int r, int column) const {
    return up + unsigned(min(firsts[h] + r, p.rank - 1) * width + h * p.n + column);
  }

  // It needs no mask: the ranks around a span are zero here, and those past the slot's in `inner`.
  __device__ void load_weights(int column, int offset) {
#pragma unroll
    for (int i = 0; i < 4 * HALVES; i++) {
      const int h = i / 4, r = offset + quarter_of(lane) * 4 + i % 4;
      const uint4 four = load_streaming(weights_at(h, r, min(column, p.n - 8)));
      weights[h][i % 4] = {four.x, four.y, four.z, four.w};
    }
  }

  // Adds up the splits, of which BATCH are in flight at once, and applies the norm.
  template <int BATCH>
  __device__ Inner load_inner(int offset) const {
    const int group = blockIdx.y, tiles = cdiv(p.rank, RANKS);
    float4 totals[HALVES] = {};
    float squares = 0;
#pragma unroll 1
    for (int split = 0; split < p.splits; split += BATCH) {
      float4 parts[BATCH][HALVES] = {};
      float more[cdiv(BATCH, 4)] = {};
#pragma unroll
      for (int i = 0; i < BATCH; i += 4) {
        const int own = split + i + quarter_of(lane);
        if (p.squares && own < min(split + BATCH, p.splits))
          more[i / 4] = p.squares[(group * p.splits + own) * ROWS + row_of(lane)];
      }
#pragma unroll
      for (int h = 0; h < HALVES; h++) {
        const int tile = (group * tiles + unsigned(firsts[h] + offset) / RANKS) * p.splits + split;
        const float4* from = reinterpret_cast<const float4*>(p.inner) + (tile * LANES + lane);
        for (int i = 0; i < BATCH; i++)
          if (offset < counts[h] && split + i < p.splits) parts[i][h] = from[i * LANES];
      }
      for (const float part : more) squares += part;
#pragma unroll
      for (int i = 0; i < BATCH * HALVES; i++) totals[i % HALVES] += parts[i / HALVES][i % HALVES];
    }
    const float factor = p.squares ? rsqrtf(fmaf(sum_across(squares, 4), p.inverse_k, p.eps)) : 1;
    Inner inner;
    for (int h = 0; h < HALVES; h++) {
      inner.halves[h] = {pack<T>(totals[h].x * factor, totals[h].y * factor),
                         pack<T>(totals[h].z * factor, totals[h].w * factor)};
    }
    return inner;
  }

  // The instruction's upper rows are the even columns, and it wants pairs of ranks in a word.
  __device__ void add(Inner inner) {
    constexpr unsigned EVEN = 0x5410, ODD = 0x7632;
#pragma unroll
    for (int i = 0; i < 4 * HALVES; i++) {
      const int h = i / 4, j = i % 4;
      auto pair = [&](int r, unsigned which) {
        return __byte_perm(weights[h][r].words[j], weights[h][r + 1].words[j], which);
      };
      const uint4 left = {pair(0, EVEN), pair(0, ODD), pair(2, EVEN), pair(2, ODD)};
      mma<T>(sums[h][j], left, inner.halves[h]);
    }
  }

  __device__ float& sum(int h, int token, int i) { return sums[h][i / 2][i % 2 * SUMS + token]; }

  __device__ float output(int token, int i) {
    constexpr float GELU_SLOPE = 1.5957691216f;  // its (1 + tanh(x)) / 2 is sigmoid(2 * x)
    const float y = sum(0, token, i);
    if (HALVES == 1) return y;
    const float z = y * (p.gelu ? fmaf(y * y, 0.044715f * GELU_SLOPE, GELU_SLOPE) : 1);
    return __fdividef(y, 1 + __expf(-z)) * sum(HALVES - 1, token, i);
  }

  __device__ void run(Group group, int first) {
    const int end = min(first + p.rounds * UP_COLUMNS, p.n), own = quarter_of(lane) * SUMS;
    const int tokens[SUMS] = {group.token(own), group.token(own + 1)};
    int longest = 0;
#pragma unroll
    for (int h = 0; h < HALVES; h++) {
      const int2 span = p.spans[(slot * HALVES + h) * cdiv(p.n, STRETCH) + first / STRETCH];
      firsts[h] = span.x & -RANKS, counts[h] = span.y - firsts[h];
      longest = max(longest, counts[h]);
    }
    if (longest) load_weights(first + row_of(lane) * 8, 0);
#pragma unroll
    for (int h = 0; h < HALVES; h++) {
#pragma unroll 1
      for (int r = lane + (p.rounds > 1 ? 0 : RANKS); r < counts[h]; r += LANES)
        prefetch(weights_at(h, r, first), (end - first) * sizeof(T));
    }
    wait();

    Words<8> products[HALVES][SUMS], residuals[SUMS];
    auto load_rows = [&](int column) {
#pragma unroll
      for (int t = 0; t < SUMS; t++) {
        const int inside = min(column, p.n - 8);
        for (int h = 0; h < HALVES; h++)
          products[h][t] = Words<8>::at(p.product + (tokens[t] * width + h * p.n + inside));
        residuals[t] = {};
        if (HALVES == 1 && p.residual)
          residuals[t] = Words<8>::at(p.out + (tokens[t] * p.n + inside));
      }
    };
    load_rows(first + row_of(lane) * 8);
    const Inner inner = longest ? load_inner<HALVES == 1 ? 8 : 2>(0) : Inner{};
#pragma unroll 1
    while (true) {
      const int column = first + row_of(lane) * 8;
#pragma unroll
      for (int i = 0; i < HALVES * SUMS * 4; i++) {
        const int h = i / 4 / SUMS, t = i / 4 % SUMS, j = i % 4;
        const float2 pair = unpack<T>(products[h][t].words[j]);
        sum(h, t, 2 * j) = pair.x, sum(h, t, 2 * j + 1) = pair.y;
      }
      add(inner);
#pragma unroll 1
      for (int offset = RANKS; offset < longest; offset += RANKS)
        load_weights(column, offset), add(load_inner<HALVES == 1 ? 4 : 1>(offset));
#pragma unroll
      for (int t = 0; t < SUMS; t++) {
        float y[8];
        for (int i = 0; i < 8; i += 2) {
          const float2 added = unpack<T>(residuals[t].words[i / 2]);
          y[i] = fmaf(output(t, i), p.scale, added.x);
          y[i + 1] = fmaf(output(t, i + 1), p.scale, added.y);
        }
        store_if<8>(own + t < group.size && column < p.n, p.out + (tokens[t] * p.n + column), y);
      }
      if ((first += UP_COLUMNS) >= end) return;
      load_rows(column + UP_COLUMNS);
      if (longest) load_weights(column + UP_COLUMNS, 0);
    }
  }
};

// The grid is (blocks of columns, groups).
template <typename T, int HALVES>
__global__ void __maxnreg__(UP_REGISTERS) project_up(const __grid_constant__ Up<T> p) {
  release_if(true);
  const int warp = uniform((blockIdx.x * blockDim.x + threadIdx.x) / LANES);
  const int first = warp * p.rounds * UP_COLUMNS;
  const Group group = p.adapters.group(blockIdx.y);
  if (!group.size || first >= p.n) return idle();
  Raiser<T, HALVES>{p, group.slot}.run(group, first);
}

}  // namespace

void lora_down(Address x, Address down, Address ranks, Address inner, Address squares,
               Address order, Address starts, int slots, int groups, int k, int rank, int splits,
               int passes, bool ahead, int shared_percent, bool bfloat16, bool dependent_launch,
               Address stream) {
  if (k % (DEPTH * STEP) || splits != cdiv(k, passes * PASS))
    throw std::runtime_error("lora_down: the shape is not supported");
  const Adapters adapters = {(const int*)order, (const int*)starts, slots, 0};
  Launch launch = {dim3(splits, cdiv(rank, RANKS), groups), DOWN_WARPS, 0, dependent_launch,
                   stream};
  launch.shared_percent = shared_percent;
  auto typed = [&](auto zero) {
    using T = decltype(zero);
    launch(project_down<T>, Down<T>{(const T*)x, (const T*)down, (const int*)ranks, (float*)inner,
                                    (float*)squares, adapters, k, rank, passes, ahead});
  };
  bfloat16 ? typed(BFloat16{}) : typed(Float16{});
}

void lora_up(Address product, Address up, Address spans, Address out, Address inner,
             Address squares, Address order, Address starts, int slots, int groups, int reach,
             int n, int k, int rank, int splits, const std::string& gate, bool residual, float eps,
             float scale, int warps, int rounds, int shared_percent, bool bfloat16,
             bool dependent_launch, Address stream) {
  if (n % 8 || STRETCH % (rounds * UP_COLUMNS) || (residual && !gate.empty()))
    throw std::runtime_error("lora_up: the shape is not supported");
  const Adapters adapters = {(const int*)order, (const int*)starts, slots, reach};
  const dim3 grid(cdiv(n, warps * rounds * UP_COLUMNS), groups);
  Launch launch = {grid, warps, 0, dependent_launch, stream};
  launch.shared_percent = shared_percent;
  auto typed = [&](auto zero) {
    using T = decltype(zero);
    launch(gate.empty() ? project_up<T, 1> : project_up<T, 2>,
           Up<T>{(const T*)product, (const T*)up, (const int2*)spans, (T*)out, (const float*)inner,
                 (const float*)squares, adapters, n, rank, splits, rounds, 1.f / k, eps, scale,
                 gate == "gelu", residual});
  };
  bfloat16 ? typed(BFloat16{}) : typed(Float16{});
}

}  // namespace ferrule
