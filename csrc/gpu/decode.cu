// Decode attention for a few requests, with the norms, RoPE and the cache write. A cluster of
// blocks serves one KV head of one request and merges through shared memory, which saves the
// kernel that Triton needs for it.
#include <cooperative_groups.h>

#include <cuda/ptx>

#include "heads.cuh"

namespace ferrule {
namespace {

[[maybe_unused]] constexpr int TILE = 16;
constexpr int MAX_GROUP = ROWS, MAX_WARPS = 12, MAX_SPLITS = 16;

template <typename T>
struct Problem {
  const T *qkv, *q_norm, *k_norm;
  const float* rope;
  T *keys, *values;
  const int *table, *lengths;
  T* out;
  int kv_heads, group, table_width, window, release, prefetch_rounds;
  float scale, eps;
};

// One query head's softmax over some of the keys, in base 2.
template <int D>
struct alignas(16) Part {
  float sums[D], peak, total;
};

// A warp's norm and RoPE of one head. What it needs of the step is fetched on construction.
template <typename T, int D>
struct Rotation {
  static constexpr int PAIRS = D / 2 / LANES;
  float cos[PAIRS], sin[PAIRS], first_weight[PAIRS], second_weight[PAIRS];
  bool normed;

  __device__ Rotation(const float* angles, const T* weight) : normed(weight) {
    for (int j = 0; j < PAIRS; j++) {
      const int i = j * LANES + threadIdx.x % LANES;
      cos[j] = angles[i], sin[j] = angles[D / 2 + i];
      first_weight[j] = normed ? float(weight[i]) : 1;
      second_weight[j] = normed ? float(weight[D / 2 + i]) : 1;
    }
  }

  __device__ void apply(const T* head, float eps, T* out) const {
    const int lane = threadIdx.x % LANES;
    float a[PAIRS], b[PAIRS], squares = 0;
    for (int j = 0; j < PAIRS; j++) {
      a[j] = head[j * LANES + lane], b[j] = head[D / 2 + j * LANES + lane];
      squares += a[j] * a[j] + b[j] * b[j];
    }
    const float factor = normed ? rsqrtf(sum_across(squares, LANES) / D + eps) : 1;
    for (int j = 0; j < PAIRS; j++) {
      const float x = a[j] * factor * first_weight[j], y = b[j] * factor * second_weight[j];
      reinterpret_cast<unsigned*>(out)[j * LANES + lane] =
          pack<T>(x * cos[j] - y * sin[j], y * cos[j] + x * sin[j]);
    }
  }
};

// TILE tokens in a warp's registers, laid out for `multiply`. A lane's four values are those of the
// tokens whose scores it is left with.
template <typename T, int D>
struct Tile {
  uint4 keys[2][D / 32], values[4][D / 64];

  static __device__ int key_token(int i) { return i * ROWS + row_of(threadIdx.x % LANES); }
  static __device__ int value_token(int i) {
    return i / 2 * ROWS + quarter_of(threadIdx.x % LANES) * 2 + i % 2;
  }

  // Reads the tokens from `first` on. `step` is the distance between them: zero repeats one token.
  template <typename Read>
  __device__ void fill(const T* key, const T* value, int step, int first, Read read) {
    const int lane = threadIdx.x % LANES;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (key_token(i) < first) continue;
      for (int c = 0; c < D / 32; c++)
        keys[i][c] = read(key + key_token(i) * step + c * 32 + quarter_of(lane) * 8);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (value_token(i) < first) continue;
      for (int c = 0; c < D / 64; c++)
        values[i][c] = read(value + value_token(i) * step + c * 64 + row_of(lane) * 8);
    }
  }
};

// A warp's running softmax. A lane keeps the peak and total of the query head of its row, and sums
// for the two heads of its quarter: the values are the left operand, which wastes none of it.
template <typename T, int D>
struct Softmax {
  float sums[D / 16][4] = {}, peak = NOTHING, total = 0;

  // Only the tile's tokens from `oldest` to `newest` count.
  __device__ void absorb(const T* query, const Tile<T, D>& tile, int oldest, int newest,
                         float scale) {
    const int quarter = quarter_of(threadIdx.x % LANES);
    float scores[2][4] = {}, new_peak = peak;
#pragma unroll
    for (int c = 0; c < D / 32; c++) {
      const uint4 q[1] = {*reinterpret_cast<const uint4*>(query + c * 32 + quarter * 8)};
      for (int i = 0; i < 2; i++) multiply<T>(scores[i], q, tile.keys[i][c]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float& score = scores[i / 2][i % 2];
      score = tile.value_token(i) >= oldest && tile.value_token(i) <= newest ? score * scale
                                                                             : -INFINITY;
      new_peak = fmaxf(new_peak, score);
    }
    new_peak = max_across(new_peak, 4);
    const float decay = exp2_fast(peak - new_peak);
    peak = new_peak, total *= decay;
    unsigned weights[2];
    float decays[2];
    for (int i = 0; i < 2; i++) {
      const float a = exp2_fast(scores[i][0] - peak), b = exp2_fast(scores[i][1] - peak);
      total += a + b, weights[i] = pack<T>(a, b);
      decays[i] = __shfl_sync(~0u, decay, (quarter * 2 + i) * 4);
    }
#pragma unroll
    for (int e = 0; e < D / 16;
         e++) {  // a word has two elements of one token, and mma wants the reverse
      auto word = [&](int i) {
        return reinterpret_cast<const unsigned*>(&tile.values[i][e / 4])[e % 4];
      };
      const uint4 transposed = {
          __byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
          __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)};
      for (int i = 0; i < 4; i++) sums[e][i] *= decays[i % 2];
      mma<T>(sums[e], transposed, {weights[0], weights[1]});
    }
  }

  __device__ void store(Part<D>* parts, int group) const {
    const int row = row_of(threadIdx.x % LANES), quarter = quarter_of(threadIdx.x % LANES);
    const float whole = sum_across(total, 4);
    if (row < group && quarter == 0) parts[row].peak = peak, parts[row].total = whole;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (quarter * 2 + i >= group) continue;
      for (int e = 0; e < D / 16; e += 2) {
        float* to = parts[quarter * 2 + i].sums + e / 4 * 64 + row * 8 + e % 4 * 2;
        *reinterpret_cast<float4*>(to) = {sums[e][i], sums[e][2 + i], sums[e + 1][i],
                                          sums[e + 1][2 + i]};
      }
    }
  }
};

// A warp's merge of `count` parts that lie `stride` apart. A lane has every LANES-th sum.
template <int D>
struct Merged {
  float sums[D / LANES] = {}, peak, total;

  __device__ Merged(const Part<D>* parts, int count, int stride) {
    const int lane = threadIdx.x % LANES, index = lane % MAX_SPLITS;
    const Part<D>& own = parts[min(index, count - 1) * stride];
    peak = max_across(own.peak, MAX_SPLITS);
    const float weight = index < count ? exp2_fast(own.peak - peak) : 0;
    total = sum_across(weight * own.total, MAX_SPLITS);
#pragma unroll 4
    for (int i = 0; i < count; i++) {
      const float share = __shfl_sync(~0u, weight, i);
      for (int j = 0; j < D / LANES; j++)
        sums[j] += share * parts[i * stride].sums[j * LANES + lane];
    }
  }
};

template <typename T, int D>
__global__ void __launch_bounds__(MAX_WARPS* LANES) attend(Problem<T> p) {
#if __CUDA_ARCH__ >= 900
  namespace ptx = cuda::ptx;
  __shared__ alignas(16) T fresh[MAX_GROUP + 2][D + 32];  // the queries, then the new key and value
  __shared__ uint64_t mailbox;  // counts the bytes that reach the first block
  extern __shared__ float4 shared[];

  release_if(p.release == AT_START);
  const int split = blockIdx.x, splits = gridDim.x, head = blockIdx.y, request = blockIdx.z;
  const int warp = threadIdx.x / LANES, warps = blockDim.x / LANES, lane = threadIdx.x % LANES;
  Part<D>*of_warps = reinterpret_cast<Part<D>*>(shared), *of_blocks = of_warps + warps * p.group;
  const int position = p.lengths[request] - 1, oldest = max(position + 1 - p.window, 0);
  const int stride = splits * warps * TILE, start = (oldest / TILE + warp * splits + split) * TILE;
  auto place = [&](int token) {
    const size_t block = p.table[request * p.table_width + token / PAGE];
    return ((block * p.kv_heads + head) * PAGE + token % PAGE) * D;
  };
  Tile<T, D> tile;
  auto load = [&](int first) {
    const size_t at = place(first);
    tile.fill(p.keys + at, p.values + at, D, 0, [](const T* from) { return load_streaming(from); });
  };

  if (splits > 1) {
    if (split == 0 && threadIdx.x == 0) {
      const uint32_t num_bytes = splits * p.group * (D + 2) * sizeof(float);
      ptx::mbarrier_init(&mailbox, 1);
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &mailbox,
                                     num_bytes);
    }
    cooperative_groups::this_cluster().sync();
  }
  const Rotation<T, D> rotation(p.rope + size_t(position) * D,
                                warp < p.group ? p.q_norm : p.k_norm);
  const size_t slot = place(position);
  if (start <= position) load(start);
  if (const int later = start + (lane + 1) * stride; later < position && lane < p.prefetch_rounds) {
    prefetch(p.keys + place(later), TILE * D * sizeof(T));
    prefetch(p.values + place(later), TILE * D * sizeof(T));
  }
  wait();
  release_if(p.release == AFTER_WAIT);

  const T* heads = p.qkv + size_t(request) * (p.group + 2) * p.kv_heads * D;
  const T* key = heads + (p.group * p.kv_heads + head) * D;
  const bool copies = lane < D / 8;
  if (warp <= p.group) {
    uint4 value;
    if (warp == p.group && copies)
      value = reinterpret_cast<const uint4*>(key + p.kv_heads * D)[lane];
    rotation.apply(warp < p.group ? heads + (head * p.group + warp) * D : key, p.eps, fresh[warp]);
    if (warp == p.group && copies) reinterpret_cast<uint4*>(fresh[warp + 1])[lane] = value;
  }
  __syncthreads();
  const T *new_key = fresh[p.group], *new_value = fresh[p.group + 1];
  if (split == 0 && warp == warps - 1 && copies) {
    reinterpret_cast<uint4*>(p.keys + slot)[lane] = reinterpret_cast<const uint4*>(new_key)[lane];
    reinterpret_cast<uint4*>(p.values + slot)[lane] =
        reinterpret_cast<const uint4*>(new_value)[lane];
  }

  Softmax<T, D> softmax;
  for (int first = start; first <= position; first += stride) {
    if (first != start) load(first);
    if (first + TILE > position) {  // the new token also replaces the garbage that follows it
      tile.fill(new_key, new_value, 0, position - first,
                [](const T* from) { return *reinterpret_cast<const uint4*>(from); });
    }
    softmax.absorb(fresh[min(row_of(lane), p.group - 1)], tile, oldest - first, position - first,
                   p.scale);
  }
  release_if(p.release == AFTER_LOOP);
  softmax.store(of_warps + warp * p.group, p.group);
  __syncthreads();
  if (warp >= p.group) return;

  Merged<D> merged(of_warps + warp, warps, p.group);
  if (splits > 1) {  // by asynchronous stores, since a cluster's barrier also fences global memory
    auto cluster = cooperative_groups::this_cluster();
    Part<D>* part = cluster.map_shared_rank(of_blocks + split * p.group + warp, 0);
    uint64_t* counter = cluster.map_shared_rank(&mailbox, 0);
    for (int j = 0; j < D / LANES; j++)
      ptx::st_async(part->sums + j * LANES + lane, merged.sums[j], counter);
    if (lane == 0)
      ptx::st_async(&part->peak, merged.peak, counter),
          ptx::st_async(&part->total, merged.total, counter);
    if (split > 0) return;
    while (!ptx::mbarrier_try_wait_parity(&mailbox, 0)) {
    }
    merged = Merged<D>(of_blocks + warp, splits, p.group);
  }
  T* out = p.out + ((size_t(request) * p.kv_heads + head) * p.group + warp) * D;
  for (int j = 0; j < D / LANES; j++)
    out[j * LANES + lane] = T(__fdividef(merged.sums[j], merged.total));
#else
  __trap();
#endif
}

template <typename T, int D>
void run(const Problem<T>& p, Launch launch) {
  launch.shared_bytes = (launch.warps + launch.cluster) * p.group * sizeof(Part<D>);
  check(cudaFuncSetAttribute(attend<T, D>, cudaFuncAttributeNonPortableClusterSizeAllowed, true));
  launch(attend<T, D>, p);
}

}  // namespace

void decode(Address qkv, Address q_norm, Address k_norm, Address rope, Address keys, Address values,
            Address table, Address lengths, Address out, int requests, int kv_heads, int group,
            int head_size, int table_width, int window, float scale, float eps, int splits,
            int warps, int release, int prefetch_rounds, bool claims_l1, bool bfloat16,
            bool dependent_launch, Address stream) {
  const bool fits =
      group <= MAX_GROUP && group < warps && warps <= MAX_WARPS && splits <= MAX_SPLITS;
  if (!fits || (head_size != 64 && head_size != 128)) {
    throw std::runtime_error("decode: the shape is not supported");
  }
  auto typed = [&](auto zero) {
    using T = decltype(zero);
    const Problem<T> p = {(const T*)qkv,
                          (const T*)q_norm,
                          (const T*)k_norm,
                          (const float*)rope,
                          (T*)keys,
                          (T*)values,
                          (const int*)table,
                          (const int*)lengths,
                          (T*)out,
                          kv_heads,
                          group,
                          table_width,
                          window,
                          release,
                          prefetch_rounds,
                          scale,
                          eps};
    // Loads in flight take room in L1, of which a predecessor may have left little. Asking for it
    // back makes each processor finish with that kernel first.
    const Launch launch = {dim3(splits, kv_heads, requests),
                           warps,
                           0,
                           dependent_launch,
                           stream,
                           unsigned(splits),
                           claims_l1 ? 25u : 0};
    head_size == 64 ? run<T, 64>(p, launch) : run<T, 128>(p, launch);
  };
  bfloat16 ? typed(BFloat16{}) : typed(Float16{});
}

}  // namespace ferrule
