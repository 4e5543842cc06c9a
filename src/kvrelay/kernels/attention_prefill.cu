
// Flash attention on tensor cores, reading K and V straight from their pages. A block takes
// TILE_QUERIES tokens of one row for one head, and each of its four warps a quarter of them.

constexpr int THREADS = 128;
constexpr int TILE_KEYS = 64;
constexpr int STRIPS = TILE_QUERIES / 64;  // of 16 queries, in one warp
constexpr int PITCH = VECTORS + 1;         // the spare vector spreads a column over all banks

__device__ unsigned shared_address(const Vector* at) { return __cvta_generic_to_shared(at); }

// Starts to copy a tile to shared memory. A line whose `source` is null is filled with zeros.
template <int LINES, typename Source>
__device__ void fetch(Vector* tile, const void* any_address, Source source) {
#pragma unroll
  for (int pass = 0; pass < LINES; pass += THREADS / 8) {
    const int line = pass + threadIdx.x / 8;
    const Vector* from = source(line);
#pragma unroll
    for (int first = 0; first < VECTORS; first += 8) {
      const int at = first + threadIdx.x % 8;
      if (at < VECTORS)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                         shared_address(tile + line * PITCH + at)),
                     "l"(from ? from + at : any_address), "r"(from ? 16 : 0));
    }
  }
}

__device__ void await_fetches() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Four 8x8 matrices. Each lane gives the address of one of their 32 lines.
__device__ void load(unsigned (&to)[4], const Vector* line) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(line)));
}

__device__ void load_transposed(unsigned (&to)[4], const Vector* line) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(line)));
}

// c (16x8) += a (16x16) * b (16x8). Of c, a lane holds columns 2 * (lane % 4) and the next: in
// c[0] and c[1] those of line lane / 4, and in c[2] and c[3] those of the line eight below.
__device__ void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE ".f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ unsigned pack(float low, float high) {
  unsigned pair;
  asm("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// The grid is (heads, tiles of the longest row, rows from `first_row`).
extern "C" __global__ void __launch_bounds__(THREADS)
prefill(Element* pool, const int* offsets, int64 columns, int64 window,
        const Element* query, int64 query_token, int64 query_head, const int64* positions,
        float scale, float softcap, const float* sinks, Element* output,
        const int64* bounds, int64 first_row) {
  const int head = blockIdx.x, row = first_row + blockIdx.z;
  // Later tiles have more keys, so they start first.
  const int first_token = bounds[row] + (gridDim.y - 1 - blockIdx.y) * TILE_QUERIES;
  const int count = min(TILE_QUERIES, int(bounds[row + 1]) - first_token);
  if (count <= 0) return;
  const int reach = window, start = positions[first_token];
  const int begin = max(0, start - reach + 1), end = start + count;
  const int kv_head = head / (gridDim.x / KV_HEADS);

  extern __shared__ Vector q_tile[];
  Vector *k_tile = q_tile + TILE_QUERIES * PITCH, *v_tile = k_tile + TILE_KEYS * PITCH;
  const auto fetch_context = [&](Vector* tile, int part, int base) {
    const Pages pages(pool, offsets, columns, row, part, kv_head);
    fetch<TILE_KEYS>(tile, pool, [&](int line) {
      return pages.find(base + line, base + line >= begin && base + line < end);
    });
  };
  fetch<TILE_QUERIES>(q_tile, pool, [&](int line) {
    return line < count ? head_of(query, query_token, query_head, first_token + line, head) : nullptr;
  });
  int base = begin - begin % TILE_KEYS;
  fetch_context(k_tile, 0, base);

  const int lane = threadIdx.x % 32, warp_line = threadIdx.x / 32 * STRIPS * 16;
  const int own_line = warp_line + lane / 4, own_column = lane % 4 * 2;
  const float to_log2 = scale * LOG2_E;
  float sum[STRIPS][VECTORS][4] = {}, total[STRIPS][2] = {}, highest[STRIPS][2];
  EACH(s, STRIPS) highest[s][0] = highest[s][1] = LOWEST;

  for (; base < end; base += TILE_KEYS) {
    // V arrives while the scores are computed, and the next K while they are applied.
    await_fetches();
    fetch_context(v_tile, 1, base);
    float score[STRIPS][TILE_KEYS / 8][4] = {};
    EACH(d, VECTORS / 2) {
      unsigned q[STRIPS][4], k[4];
      EACH(s, STRIPS) load(q[s], q_tile + (warp_line + s * 16 + lane % 16) * PITCH + 2 * d + lane / 16);
      EACH(n, TILE_KEYS / 16) {
        load(k, k_tile + (n * 16 + lane / 16 * 8 + lane % 8) * PITCH + 2 * d + lane / 8 % 2);
        EACH(s, STRIPS) EACH(j, 2) multiply_add(score[s][2 * n + j], q[s], k[2 * j], k[2 * j + 1]);
      }
    }
    await_fetches();
    if (base + TILE_KEYS < end) fetch_context(k_tile, 0, base + TILE_KEYS);

    if (softcap) {
      const float cap = softcap / scale, inverse = scale / softcap;
      EACH(s, STRIPS) EACH(n, TILE_KEYS / 8) EACH(i, 4)
        score[s][n][i] = tanhf(score[s][n][i] * inverse) * cap;
    }
    if (base + TILE_KEYS > start + 1 || base < end - reach) {  // some query misses some key
      const int corner = start + own_line - base - own_column;
      EACH(s, STRIPS) EACH(n, TILE_KEYS / 8) EACH(i, 4) {
        const int distance = corner + s * 16 + i / 2 * 8 - n * 8 - i % 2;
        if (unsigned(distance) >= unsigned(reach)) score[s][n][i] = masked();
      }
    }
    EACH(s, STRIPS) EACH(half, 2) {
      float high = masked();
      EACH(n, TILE_KEYS / 8) EACH(i, 2) high = fmaxf(high, score[s][n][2 * half + i]);
      EACH(i, 2) high = fmaxf(high, __shfl_xor_sync(~0u, high, 1 << i));
      high = fmaxf(high * to_log2, highest[s][half]);
      const float decay = power_of_2(highest[s][half] - high);
      highest[s][half] = high;
      total[s][half] *= decay;
      EACH(d, VECTORS) EACH(i, 2) sum[s][d][2 * half + i] *= decay;
      EACH(n, TILE_KEYS / 8) EACH(i, 2) {
        float& weight = score[s][n][2 * half + i];
        weight = power_of_2(weight * to_log2 - high);
        total[s][half] += weight;
      }
    }
    EACH(n, TILE_KEYS / 16) {
      unsigned weights[STRIPS][4], v[4];
      EACH(s, STRIPS) EACH(i, 4) {
        const float* pair = score[s][2 * n + i / 2] + i % 2 * 2;
        weights[s][i] = pack(pair[0], pair[1]);
      }
      EACH(d, VECTORS / 2) {
        load_transposed(v, v_tile + (n * 16 + lane % 16) * PITCH + 2 * d + lane / 16);
        EACH(s, STRIPS) EACH(j, 2) multiply_add(sum[s][2 * d + j], weights[s], v[2 * j], v[2 * j + 1]);
      }
    }
  }

  EACH(s, STRIPS) EACH(half, 2) {
    float all = total[s][half];
    EACH(i, 2) all += __shfl_xor_sync(~0u, all, 1 << i);
    if (sinks) all += power_of_2(sinks[head] * LOG2_E - highest[s][half]);
    const float inverse = 1 / all;
    const int line = own_line + s * 16 + half * 8;
    Element* to = output + (int64(first_token + line) * gridDim.x + head) * HEAD_DIM + own_column;
    if (line < count) EACH(d, VECTORS) {
      const float* pair = sum[s][d] + 2 * half;
      *reinterpret_cast<unsigned*>(to + 8 * d) = pack(pair[0] * inverse, pair[1] * inverse);
    }
  }
}
