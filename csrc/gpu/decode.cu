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

template <typename T, typename E>
struct Problem {
  const T *qkv, *q_norm, *k_norm;
  const float *scales, *rope;
  E *keys, *values;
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

  // Calls keep(j, pair) for the lane's pairs, of which the j-th belongs at j * LANES + lane.
  template <typename Keep>
  __device__ void apply(const T* head, float eps, Keep keep) const {
    const int lane = threadIdx.x % LANES;
    float a[PAIRS], b[PAIRS], squares = 0;
    for (int j = 0; j < PAIRS; j++) {
      a[j] = head[j * LANES + lane], b[j] = head[D / 2 + j * LANES + lane];
      squares += a[j] * a[j] + b[j] * b[j];
    }
    const float factor = normed ? rsqrtf(sum_across(squares, LANES) / D + eps) : 1;
    for (int j = 0; j < PAIRS; j++) {
      const float x = a[j] * factor * first_weight[j], y = b[j] * factor * second_weight[j];
      keep(j, float2{x * cos[j] - y * sin[j], y * cos[j] + x * sin[j]});
    }
  }
};

// A lane's share of one head's scales: of its pairs of a key, and every LANES-th of a value.
template <int D>
struct Scales {
  float2 keys[D / 2 / LANES];
  float values[D / LANES];

  __device__ void load(const float* of_keys, const float* of_values) {
    const int lane = threadIdx.x % LANES;
    for (int j = 0; j < D / 2 / LANES; j++)
      keys[j] = reinterpret_cast<const float2*>(of_keys)[j * LANES + lane];
    for (int j = 0; j < D / LANES; j++) values[j] = of_values[j * LANES + lane];
  }
};

// From global memory, where it is read once, or else from shared memory.
template <bool GLOBAL>
__device__ void read(uint4& to, const void* from) {
  to = GLOBAL ? load_streaming(from) : *static_cast<const uint4*>(from);
}
template <bool GLOBAL>
__device__ void read(uint2& to, const void* from) {
  if (!GLOBAL) to = *static_cast<const uint2*>(from);
  else
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
        "ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.v2.u32 {%0, %1}, [%2], policy; }"
        : "=r"(to.x), "=r"(to.y)
        : "l"(from));
}

// TILE tokens in a warp's registers, laid out for `multiply`. A lane's four values are those of the
// tokens whose scores it is left with.
template <typename E, int D>
struct Tile {
  static constexpr int RUN = 16 / sizeof(E);  // of a key's elements, in one load. A value's is 8
  uint4 keys[2][D / 4 / RUN];
  std::conditional_t<CODED<E>, uint2, uint4> values[4][D / 64];

  // Where in a key the c-th eight of the lane's elements lie.
  static __device__ int key_column(int c) {
    return (c * 8 / RUN * 4 + quarter_of(threadIdx.x % LANES)) * RUN + c * 8 % RUN;
  }
  static __device__ int key_token(int i) { return i * ROWS + row_of(threadIdx.x % LANES); }
  static __device__ int value_token(int i) {
    return i / 2 * ROWS + quarter_of(threadIdx.x % LANES) * 2 + i % 2;
  }

  // Reads the tokens from `first` on. `step` is the distance between them: zero repeats one token.
  template <bool GLOBAL>
  __device__ void fill(const E* key, const E* value, int step, int first) {
    const int lane = threadIdx.x % LANES;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (key_token(i) < first) continue;
      for (int c = 0; c < D / 4 / RUN; c++)
        read<GLOBAL>(keys[i][c], key + key_token(i) * step + c * 4 * RUN + quarter_of(lane) * RUN);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (value_token(i) < first) continue;
      for (int c = 0; c < D / 64; c++)
        read<GLOBAL>(values[i][c], value + value_token(i) * step + c * 64 + row_of(lane) * 8);
    }
  }

  __device__ uint4 key(int i, int c) const {
    if constexpr (CODED<E>) return widen(reinterpret_cast<const uint2*>(keys[i])[c]);
    else return keys[i][c];
  }

  // The lane's e-th pair of elements. A word has those of one token, and mma wants the reverse.
  __device__ uint4 transposed_values(int e) const {
    auto mix = [&](int i, int selector) {
      auto word = [&](int i) { return reinterpret_cast<const unsigned*>(values[i])[e * 8 / RUN]; };
      return __byte_perm(word(i), word(i + 1), selector);
    };
    if constexpr (CODED<E>) {
      const int selector = e % 2 ? 0x7362 : 0x5140;
      return widen({mix(0, selector), mix(2, selector)});
    } else return {mix(0, 0x5410), mix(0, 0x7632), mix(2, 0x5410), mix(2, 0x7632)};
  }
};

// A warp's running softmax. A lane keeps the peak and total of the query head of its row, and sums
// for the two heads of its quarter: the values are the left operand, which wastes none of it.
template <typename E, int D>
struct Softmax {
  using T = Operand<E>;
  float sums[D / 16][4] = {}, peak = NOTHING, total = 0;

  // Only the tile's tokens from `oldest` to `newest` count.
  __device__ void absorb(const T* query, const Tile<E, D>& tile, int oldest, int newest,
                         float scale) {
    const int quarter = quarter_of(threadIdx.x % LANES);
    float scores[2][4] = {}, new_peak = peak;
#pragma unroll
    for (int c = 0; c < D / 32; c++) {
      const uint4 q[1] = {*reinterpret_cast<const uint4*>(query + tile.key_column(c))};
      for (int i = 0; i < 2; i++) multiply<T>(scores[i], q, tile.key(i, c));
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
    for (int e = 0; e < D / 16; e++) {
      const uint4 transposed = tile.transposed_values(e);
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

template <typename T, typename E, int D>
__global__ void __launch_bounds__(MAX_WARPS* LANES) attend(Problem<T, E> p) {
#if __CUDA_ARCH__ >= 900
  namespace ptx = cuda::ptx;
  constexpr int HELD = 2 / sizeof(E);  // tiles, so that as many bytes are in flight for any E
  // The queries, then the new key and value as E. The padding keeps two rows' banks apart.
  __shared__ alignas(16) Operand<E> fresh[MAX_GROUP + 2][D + (CODED<E> ? 8 : 32)];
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
  Tile<E, D> tiles[HELD];
  auto load = [&](int first) {
    size_t at[HELD] = {place(first)};
    for (int i = 1; i < HELD; i++) at[i] = place(min(first + i * stride, position));
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      if (i == 0 || first + i * stride <= position)
        tiles[i].template fill<true>(p.keys + at[i], p.values + at[i], D, 0);
    }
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
  Scales<D> scales;
  if constexpr (CODED<E>) scales.load(p.scales + head * D, p.scales + (p.kv_heads + head) * D);
  const size_t slot = place(position);
  if (start <= position) load(start);
  if (const int later = start + (lane + HELD) * stride;
      later < position && lane < p.prefetch_rounds * HELD) {
    prefetch(p.keys + place(later), TILE * D * sizeof(E));
    prefetch(p.values + place(later), TILE * D * sizeof(E));
  }
  wait();
  release_if(p.release == AFTER_WAIT);

  const T* heads = p.qkv + size_t(request) * (p.group + 2) * p.kv_heads * D;
  const T* key = heads + (p.group * p.kv_heads + head) * D;
  const T* value = key + p.kv_heads * D;
  const T* own = warp < p.group ? heads + (head * p.group + warp) * D : key;
  E* new_key = reinterpret_cast<E*>(fresh[p.group]);
  E* new_value = reinterpret_cast<E*>(fresh[p.group + 1]);
  const bool copies = lane < D * sizeof(E) / 16;
  if (warp <= p.group) {
    auto keep = [&](int j, float2 pair) {
      reinterpret_cast<unsigned*>(fresh[warp])[j * LANES + lane] = pack<Operand<E>>(pair.x, pair.y);
    };
    if constexpr (CODED<E>) {
      float elements[D / LANES];
      for (int j = 0; j < D / LANES; j++) elements[j] = value[j * LANES + lane];
      rotation.apply(own, p.eps, [&](int j, float2 pair) {
        const float2 by = scales.keys[j];
        if (warp < p.group) return keep(j, {pair.x * by.x, pair.y * by.y});
        reinterpret_cast<__nv_fp8x2_e4m3*>(new_key)[j * LANES + lane] =
            __nv_fp8x2_e4m3(float2{__fdividef(pair.x, by.x), __fdividef(pair.y, by.y)});
      });
      for (int j = 0; j < D / LANES && warp == p.group; j++)
        new_value[j * LANES + lane] = E(__fdividef(elements[j], scales.values[j]));
    } else {
      uint4 elements;
      if (warp == p.group && copies) elements = reinterpret_cast<const uint4*>(value)[lane];
      rotation.apply(own, p.eps, keep);
      if (warp == p.group && copies) reinterpret_cast<uint4*>(new_value)[lane] = elements;
    }
  }
  __syncthreads();
  if (split == 0 && warp == warps - 1 && copies) {
    reinterpret_cast<uint4*>(p.keys + slot)[lane] = reinterpret_cast<const uint4*>(new_key)[lane];
    reinterpret_cast<uint4*>(p.values + slot)[lane] =
        reinterpret_cast<const uint4*>(new_value)[lane];
  }

  Softmax<E, D> softmax;
  auto absorb = [&](Tile<E, D>& tile, int first) {
    if (first + TILE > position)  // the new token also replaces the garbage that follows it
      tile.template fill<false>(new_key, new_value, 0, position - first);
    softmax.absorb(fresh[min(row_of(lane), p.group - 1)], tile, oldest - first, position - first,
                   p.scale);
  };
  for (int first = start; first <= position; first += HELD * stride) {
    if (first != start) load(first);
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      if (i == 0 || first + i * stride <= position) absorb(tiles[i], first + i * stride);
    }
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
  for (int j = 0; j < D / LANES; j++) {
    if constexpr (CODED<E>) merged.sums[j] *= scales.values[j];
    out[j * LANES + lane] = T(__fdividef(merged.sums[j], merged.total));
  }
#else
  __trap();
#endif
}

template <int D, typename T, typename E>
void run(const Problem<T, E>& p, Launch launch) {
  launch.shared_bytes = (launch.warps + launch.cluster) * p.group * sizeof(Part<D>);
  check(
      cudaFuncSetAttribute(attend<T, E, D>, cudaFuncAttributeNonPortableClusterSizeAllowed, true));
  launch(attend<T, E, D>, p);
}

}  // namespace

void decode(Address qkv, Address q_norm, Address k_norm, Address scales, Address rope, Address keys,
            Address values, Address table, Address lengths, Address out, int requests, int kv_heads,
            int group, int head_size, int table_width, int window, float scale, float eps,
            int splits, int warps, int release, int prefetch_rounds, bool claims_l1, bool bfloat16,
            bool dependent_launch, Address stream) {
  const bool fits =
      group <= MAX_GROUP && group < warps && warps <= MAX_WARPS && splits <= MAX_SPLITS;
  if (!fits || (head_size != 64 && head_size != 128)) {
    throw std::runtime_error("decode: the shape is not supported");
  }
  with_types(bfloat16, scales, [&](auto zero, auto element) {
    using T = decltype(zero);
    using E = decltype(element);
    const Problem<T, E> p = {(const T*)qkv,
                             (const T*)q_norm,
                             (const T*)k_norm,
                             (const float*)scales,
                             (const float*)rope,
                             (E*)keys,
                             (E*)values,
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
    head_size == 64 ? run<64>(p, launch) : run<128>(p, launch);
  });
}

}  // namespace ferrule
