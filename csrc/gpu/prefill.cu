// Attention for many queries on Hopper, over the items of ferrule_gpu/kernels/prefill.py.
//
// A block stays for many items. One thread copies keys and values ahead, or a whole warpgroup if it
// has to widen them. The other warpgroups take 64 queries each, and take turns at the matrix units:
// one's softmax runs under another's products.
#include "heads.cuh"
#include "products.cuh"

namespace ferrule {
namespace {

constexpr int QUERIES = 64;

// With narrow heads the softmax outlasts the products, and the registers hold a third warpgroup.
template <int D>
constexpr int TEAMS = D == 64 ? 3 : 2;

struct Item {
  int request, first, count, start, end, part, parts;
};

template <typename T, typename E>
struct Problem {
  std::conditional_t<CODED<E>, const E*, CUtensorMap> keys, values;
  const T *qkv, *q_norm;
  const float *scales, *rope;
  const int *table, *positions, *items, *members;
  void* out;
  int kv_heads, group, table_width;
  float scale, eps;
};

template <typename E, int D>
struct Shared {
  static constexpr int STAGES = CODED<E> && D == 128 ? 2 : 3;  // the codes take the room of one
  Slab<QUERIES> queries[TEAMS<D>][D / SLAB];
  Slab<PAGE> keys[STAGES][D / SLAB], values[STAGES][D / SLAB];
  Handover key_turns[STAGES], value_turns[STAGES];
  // Two blocks' keys and values on their way in. A thread reads only what it has fetched itself.
  uint4 codes[2][2][D / 16][CODED<E> ? WARPGROUP : 1];
};

// Calls work(item, kv_head) for this block's share. Items come longest first, so dealing them out
// forwards and backwards in turn evens the shares.
template <typename T, typename E, typename Work>
__device__ void for_each_item(const Problem<T, E>& p, Work work) {
  const int total = p.items[0] * p.kv_heads;
  for (int round = 0;; round++) {
    const int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= total) return;
    work(Item(reinterpret_cast<const Item*>(p.items + 1)[index / p.kv_heads]), index % p.kv_heads);
  }
}

// Calls work(row) for the blocks of the cache, last to first, so that those which need a mask come
// first.
template <typename T, typename E, typename Work>
__device__ void for_each_block(const Problem<T, E>& p, Work work) {
  if (!p.members) wait();  // a shared prefix is from earlier steps
  for_each_item(p, [&](const Item& item, int head) {
    const int* table = p.table + item.request * p.table_width;
    for (int index = (item.end - 1) / PAGE; index >= item.start / PAGE; index--)
      work((table[index] * p.kv_heads + head) * PAGE);
  });
}

template <typename T, int D>
__device__ void produce(const Problem<T, T>& p, Shared<T, D>& shared) {
  constexpr int STAGES = Shared<T, D>::STAGES;
  int use = 0;
  auto fetch = [&](Handover* turns, Slab<PAGE>(*buffers)[D / SLAB], const CUtensorMap& map,
                   int row) {
    Handover& turn = turns[use % STAGES];
    turn.begin_filling(use / STAGES, sizeof(buffers[0]));
    for (int s = 0; s < D / SLAB; s++) turn.copy(&buffers[use % STAGES][s], map, row, s * SLAB);
  };
  for_each_block(p, [&](int row) {
    fetch(shared.key_turns, shared.keys, p.keys, row);
    fetch(shared.value_turns, shared.values, p.values, row);
    use++;
  });
}

// Fetches one block while it widens the one before. Four threads take a row of a slab, which keeps
// their stores in different banks.
template <typename T, int D>
__device__ void produce(const Problem<T, Fp8>& p, Shared<Fp8, D>& shared) {
  constexpr int STAGES = Shared<Fp8, D>::STAGES;
  const int thread = threadIdx.x, own_row = thread / 4, quarter = thread % 4;
  int fetched = 0;
  auto fetch = [&](int kind, const Fp8* cache, int row) {
    const Fp8* from = cache + size_t(row + own_row) * D + quarter * 16;
#pragma unroll
    for (int i = 0; i < D / 16; i++) {
      const unsigned to = shared_address(&shared.codes[fetched % 2][kind][i][thread]);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to),
                   "l"(from + i % 4 * 32 * D + i / 4 * SLAB)
                   : "memory");
    }
  };
  auto fill = [&](int kind, Handover* turns, Slab<PAGE>(*buffers)[D / SLAB], int use) {
    Handover& turn = turns[use % STAGES];
    uint4 next = shared.codes[use % 2][kind][0][thread];  // the compiler lifts none above a store
    await_phase(&turn.drained, use / STAGES - 1);
#pragma unroll
    for (int i = 0; i < D / 16; i++) {
      const uint4 codes = next;
      if (i + 1 < D / 16) next = shared.codes[use % 2][kind][i + 1][thread];
      Slab<PAGE>& slab = buffers[use % STAGES][i / 4];
      slab.chunk(own_row + i % 4 * 32, 2 * quarter) = widen({codes.x, codes.y});
      slab.chunk(own_row + i % 4 * 32, 2 * quarter + 1) = widen({codes.z, codes.w});
    }
    publish_shared();
    static_cast<void>(cuda::ptx::mbarrier_arrive(&turn.filled));
  };
  auto advance = [&] {
    asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");
    if (fetched++ == 0) return;
    fill(0, shared.key_turns, shared.keys, fetched - 2);
    fill(1, shared.value_turns, shared.values, fetched - 2);
  };
  for_each_block(p, [&](int row) { fetch(0, p.keys, row), fetch(1, p.values, row), advance(); });
  advance();
}

// Barriers 1 to 3 are each team's own.
__device__ inline void await_turn(int team) { meet(4 + team, 2 * WARPGROUP); }
__device__ inline void give_turn(int team) { pass(4 + team, 2 * WARPGROUP); }

// One warpgroup's work on one item. A thread keeps the softmax of two rows of the sums.
template <typename T, typename E, int D>
struct Consumer {
  static constexpr int STAGES = Shared<E, D>::STAGES, CHUNKS = D / 8,
                       ROWS_AT_ONCE = WARPGROUP / CHUNKS;
  const Problem<T, E>& p;
  Shared<E, D>& shared;
  const Item item;
  const int head, team = uniform(threadIdx.x / WARPGROUP - 1), thread = threadIdx.x % WARPGROUP;
  float sums[D / 2], scores[PAGE / 2], peak[2], total[2], decay[2];
  uint4 weights[PAGE / 16];

  __device__ void meet_team() const { meet(1 + team, WARPGROUP); }
  __device__ int sum_row(int i) const {
    return thread / LANES * 16 + 8 * i + row_of(thread % LANES);
  }
  __device__ bool live(int row) const { return team * QUERIES + row < item.count * p.group; }
  __device__ int member(int row) const {
    return item.first + min((team * QUERIES + row) / p.group, item.count - 1);
  }
  __device__ int query_head(int row) const {
    return head * p.group + (team * QUERIES + row) % p.group;
  }
  __device__ uint4& query_chunk(int row, int chunk) const {
    return shared.queries[team][chunk / 8].chunk(row, chunk % 8);
  }

  // The norm and RoPE, four pairs of a row to a thread.
  __device__ void load_queries() {
    const int chunk = thread % CHUNKS;
    const T* heads[QUERIES / ROWS_AT_ONCE];
    Four<T> first[QUERIES / ROWS_AT_ONCE], second[QUERIES / ROWS_AT_ONCE];
    Four<float> cos[QUERIES / ROWS_AT_ONCE], sin[QUERIES / ROWS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < QUERIES / ROWS_AT_ONCE; i++) {
      const int row = i * ROWS_AT_ONCE + thread / CHUNKS, index = member(row);
      const int token = p.members ? p.members[2 * index] : index;
      const int position =
          p.members ? p.positions[token] : item.end - item.count + index - item.first;
      heads[i] = p.qkv + (size_t(token) * (p.group + 2) * p.kv_heads + query_head(row)) * D;
      const float* angles = p.rope + size_t(position) * D;
      cos[i] = Four<float>::at(angles, chunk), sin[i] = Four<float>::at(angles + D / 2, chunk);
    }
    Four<T> first_weight = {{T(1), T(1), T(1), T(1)}}, second_weight = first_weight;
    if (p.q_norm)
      first_weight = Four<T>::at(p.q_norm, chunk),
      second_weight = Four<T>::at(p.q_norm + D / 2, chunk);
    Vector<float, 8> scales;
    if constexpr (CODED<E>) scales = scales.at(p.scales + head * D, chunk);
    wait();
    release_if(true);  // no sooner, since the decode kernel goes ahead without a wait
#pragma unroll
    for (int i = 0; i < QUERIES / ROWS_AT_ONCE; i++)
      first[i] = Four<T>::at(heads[i], chunk), second[i] = Four<T>::at(heads[i] + D / 2, chunk);
#pragma unroll
    for (int i = 0; i < QUERIES / ROWS_AT_ONCE; i++) {
      float squares = 0;
      for (int e = 0; e < 4; e++)
        squares += first[i][e] * first[i][e] + second[i][e] * second[i][e];
      const float factor = p.q_norm ? rsqrtf(sum_across(squares, CHUNKS) / D + p.eps) : 1;
      unsigned turned[4];
      for (int e = 0; e < 4; e++) {
        const float a = first[i][e] * factor * first_weight[e],
                    b = second[i][e] * factor * second_weight[e];
        float x = a * cos[i][e] - b * sin[i][e], y = b * cos[i][e] + a * sin[i][e];
        if constexpr (CODED<E>) x *= scales[2 * e], y *= scales[2 * e + 1];
        turned[e] = pack<Operand<E>>(x, y);
      }
      query_chunk(i * ROWS_AT_ONCE + thread / CHUNKS, chunk) = {turned[0], turned[1], turned[2],
                                                                turned[3]};
    }
    publish_shared();
    meet_team();
  }

  __device__ void start_scores(int stage) {
    const uint64_t queries = describe(shared.queries[team]), keys = describe(shared.keys[stage]);
    begin_products();
#pragma unroll
    for (int k = 0; k < D / 16; k++) {
      const int a = k / 4 * sizeof(Slab<QUERIES>) + k % 4 * 32,
                b = k / 4 * sizeof(Slab<PAGE>) + k % 4 * 32;
      product<Operand<E>>(scores, queries + a / 16, keys + b / 16, k > 0);
    }
    commit_products();
  }

  __device__ void start_sums(int stage) {
    const uint64_t values = describe(shared.values[stage], sizeof(Slab<PAGE>));
    begin_products();
#pragma unroll
    for (int k = 0; k < PAGE / 16; k++)
      product<Operand<E>>(sums, weights[k], values + k * 16 * 128 / 16);
    commit_products();
  }

  __device__ void mask(int first_key) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int position = item.end - item.count + member(sum_row(i)) - item.first;
      const int last = position - first_key - 2 * quarter_of(thread % LANES);
#pragma unroll
      for (int c = 0; c < PAGE / 4; c++) {
        if (c / 2 * 8 + c % 2 > last) scores[c / 2 * 4 + 2 * i + c % 2] = -INFINITY;
      }
    }
  }

  // Turns the scores into weights, in place.
  __device__ void soften() {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      float highest = -INFINITY, added = 0;
#pragma unroll
      for (int c = 0; c < PAGE / 4; c++)
        highest = fmaxf(highest, scores[c / 2 * 4 + 2 * i + c % 2]);
      const float new_peak = fmaxf(peak[i], max_across(highest, 4) * p.scale);
      decay[i] = exp2_fast(peak[i] - new_peak), peak[i] = new_peak;
#pragma unroll
      for (int c = 0; c < PAGE / 4; c++) {
        float& score = scores[c / 2 * 4 + 2 * i + c % 2];
        score = exp2_fast(score * p.scale - new_peak), added += score;
      }
      total[i] = total[i] * decay[i] + added;
    }
  }

  __device__ void pack_weights() {
#pragma unroll
    for (int k = 0; k < PAGE / 16; k++) {
      auto pair = [&](int i) { return pack<Operand<E>>(scores[8 * k + i], scores[8 * k + i + 1]); };
      weights[k] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  // A weight of zero would not cancel the NaN that an unwritten slot may hold.
  __device__ void clear_values_from(int row, int stage) {
    for (row += thread / 8; row < PAGE; row += WARPGROUP / 8) {
      for (auto& slab : shared.values[stage]) slab.chunks[row][thread % 8] = {};
    }
    publish_shared();
    meet_team();
  }

  __device__ void run(int& use) {
    const int edge =
        p.members ? item.end : item.end - item.count + 1;  // every query sees the keys before it
    int first_key = (item.end - 1) / PAGE * PAGE;
    load_queries();
    for (float& sum : sums) sum = 0;
    for (int i = 0; i < 2; i++) peak[i] = NOTHING, total[i] = 0;

    shared.key_turns[use % STAGES].await(use / STAGES);
    start_scores(use % STAGES);
    await_products<0>(scores);
    shared.key_turns[use % STAGES].release();
    if (first_key + PAGE > edge) mask(first_key);
    soften();
    pack_weights();
    shared.value_turns[use % STAGES].await(use / STAGES);
    if (item.end % PAGE) clear_values_from(item.end % PAGE, use % STAGES);

    for (first_key -= PAGE; first_key >= item.start; first_key -= PAGE, use++) {
      const int stage = use % STAGES, next = (use + 1) % STAGES;
      shared.key_turns[next].await((use + 1) / STAGES);
      await_turn(team);
      start_scores(next);
      start_sums(stage);
      give_turn((team + 1) % TEAMS<D>);
      await_products<1>(scores);
      shared.key_turns[next].release();
      if (first_key + PAGE > edge) mask(first_key);
      soften();
      pin(scores);
      // This loop also keeps the assembler from lifting the next wait above the softmax.
      shared.value_turns[next].await((use + 1) / STAGES);
      await_products<0>(sums);
      shared.value_turns[stage].release();
      pack_weights();
#pragma unroll
      for (int c = 0; c < D / 2; c++) sums[c] *= decay[c / 2 % 2];
    }
    start_sums(use % STAGES);
    await_products<0>(sums);
    shared.value_turns[use++ % STAGES].release();
    for (int i = 0; i < 2; i++) total[i] = sum_across(total[i], 4);
    if constexpr (CODED<E>) scale_sums();
    p.members ? store_parts() : store_output();
  }

  __device__ void scale_sums() {
    const float* scales = p.scales + (p.kv_heads + head) * D;
#pragma unroll
    for (int j = 0; j < D / 8; j++) {
      const auto pair = Vector<float, 2>::at(scales, 4 * j + quarter_of(thread % LANES));
      for (int c = 0; c < 4; c++) sums[4 * j + c] *= pair[c % 2];
    }
  }

  __device__ void store_parts() {
    const int quarter = quarter_of(thread % LANES);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int row = sum_row(i), part = p.members[2 * member(row) + 1] + item.part;
      if (!live(row)) continue;
      float* to = static_cast<float*>(p.out) +
                  (size_t(part) * p.kv_heads * p.group + query_head(row)) * (D + 16);
      const float factor = __frcp_rn(total[i]);
#pragma unroll
      for (int j = 0; j < D / 8; j++) {
        reinterpret_cast<float2*>(to)[4 * j + quarter] = {sums[4 * j + 2 * i] * factor,
                                                          sums[4 * j + 2 * i + 1] * factor};
      }
      if (quarter == 0) to[D] = peak[i] + log2f(total[i]);
    }
    meet_team();
  }

  // By way of the queries' buffer, so that each thread writes 16 bytes.
  __device__ void store_output() {
    meet_team();
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const float factor = __frcp_rn(total[i]);
#pragma unroll
      for (int j = 0; j < D / 8; j++) {
        unsigned* words = reinterpret_cast<unsigned*>(&query_chunk(sum_row(i), j));
        words[quarter_of(thread % LANES)] =
            pack<T>(sums[4 * j + 2 * i] * factor, sums[4 * j + 2 * i + 1] * factor);
      }
    }
    meet_team();
#pragma unroll
    for (int i = 0; i < QUERIES / ROWS_AT_ONCE; i++) {
      const int row = i * ROWS_AT_ONCE + thread / CHUNKS;
      T* to = static_cast<T*>(p.out) +
              (size_t(member(row)) * p.kv_heads * p.group + query_head(row)) * D;
      if (live(row))
        reinterpret_cast<uint4*>(to)[thread % CHUNKS] = query_chunk(row, thread % CHUNKS);
    }
  }
};

template <typename T, typename E, int D>
__global__ void __launch_bounds__(WARPGROUP * (1 + TEAMS<D>), 1)
    attend(const __grid_constant__ Problem<T, E> p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int PRODUCERS = CODED<E> ? WARPGROUP : 1;
  Shared<E, D>& shared = shared_as<Shared<E, D>>();
  if (threadIdx.x < shared.STAGES) {
    shared.key_turns[threadIdx.x].init(PRODUCERS, TEAMS<D> * 4);
    shared.value_turns[threadIdx.x].init(PRODUCERS, TEAMS<D> * 4);
    publish_shared();
  }
  __syncthreads();
  if (uniform(threadIdx.x / WARPGROUP) == 0) {
    shrink_registers<CODED<E> && TEAMS<D> == 2 ? 40 : 32>();
    if (threadIdx.x < PRODUCERS) {
      produce(p, shared);
      if (blockIdx.x == 0) wait();  // even if it had no item
    }
  } else {
    grow_registers<TEAMS<D> == 2 ? 232 : 160>();
    if (threadIdx.x >= TEAMS<D> * WARPGROUP) give_turn(0);
    int use = 0;
    for_each_item(
        p, [&](const Item& item, int head) { Consumer<T, E, D>{p, shared, item, head}.run(use); });
  }
#else
  __trap();
#endif
}

template <int D, typename T, typename E>
void run(const Problem<T, E>& p, Launch launch) {
  launch.warps = 4 * (1 + TEAMS<D>);
  static_assert(sizeof(Shared<E, D>) + 1024 <= 227 * 1024);
  launch.shared_bytes = sizeof(Shared<E, D>) + 1024;
  launch(attend<T, E, D>, p);
}

}  // namespace

void prefill(Address qkv, Address q_norm, Address scales, Address rope, Address keys,
             Address values, Address table, Address positions, Address items, Address members,
             Address out, int cache_rows, int kv_heads, int group, int head_size, int table_width,
             float scale, float eps, int blocks, bool bfloat16, bool dependent_launch,
             Address stream) {
  if (head_size != 64 && head_size != 128)
    throw std::runtime_error("prefill: the shape is not supported");
  with_types(bfloat16, scales, [&](auto zero, auto element) {
    using T = decltype(zero);
    using E = decltype(element);
    auto source = [&](Address cache) {
      if constexpr (CODED<E>) return (const E*)cache;
      else return tensor_map(cache, cache_rows, head_size, PAGE);
    };
    const Problem<T, E> p = {source(keys),
                             source(values),
                             (const T*)qkv,
                             (const T*)q_norm,
                             (const float*)scales,
                             (const float*)rope,
                             (const int*)table,
                             (const int*)positions,
                             (const int*)items,
                             (const int*)members,
                             (void*)out,
                             kv_heads,
                             group,
                             table_width,
                             scale,
                             eps};
    const Launch launch = {dim3(blocks), 0, 0, dependent_launch, stream};
    head_size == 64 ? run<64>(p, launch) : run<128>(p, launch);
  });
}

}  // namespace ferrule
