
// Writes the step's new K and V to their slots. One block for each token.
extern "C" __global__ void store(Element* pool, const int* offsets, int64 columns,
                                 const int64* rows, const int64* positions,
                                 const Element* key, int64 key_token, int64 key_head,
                                 const Element* value, int64 value_token, int64 value_head) {
  const int token = blockIdx.x, row = rows[token], position = positions[token];
  for (int i = threadIdx.x; i < KV_HEADS * VECTORS; i += blockDim.x) {
    const int head = i / VECTORS, at = i % VECTORS;
    Vector* key_slot = Pages(pool, offsets, columns, row, 0, head).find(position);
    Vector* value_slot = Pages(pool, offsets, columns, row, 1, head).find(position);
    if (!key_slot) return;
    key_slot[at] = head_of(key, key_token, key_head, token, head)[at];
    value_slot[at] = head_of(value, value_token, value_head, token, head)[at];
  }
}

#ifdef TOGETHER  // how many query heads of one KV head share a block, and so one read of its KV

constexpr int THREADS = 256;
constexpr int LANES = VECTORS > 16 ? 32 : VECTORS > 8 ? 16 : VECTORS > 4 ? 8 : 4;  // to a token
constexpr int TEAMS = THREADS / LANES;  // each keeps a softmax of its own until the end
constexpr int AHEAD = 4;                // tokens that a team has in flight

// One query token attends to its context. The grid is (tokens, heads / TOGETHER, splits). With
// more than one split, each writes its output and log-sum-exp to `partial`, for `merge`.
extern "C" __global__ void __launch_bounds__(THREADS, TOGETHER * sizeof(Element) <= 8 ? 2 : 1)
decode(Element* pool, const int* offsets, int64 columns, int64 window,
       const Element* query, int64 query_token, int64 query_head, const int64* positions,
       float scale, float softcap, const float* sinks, Element* output,
       const int64* rows, float* partial) {
  const int token = blockIdx.x, heads = gridDim.y * TOGETHER, first_head = blockIdx.y * TOGETHER;
  const int lane = threadIdx.x % LANES, team = threadIdx.x / LANES;
  const bool loads = lane < VECTORS;
  const int kv_head = first_head / (heads / KV_HEADS);
  const Pages keys(pool, offsets, columns, rows[token], 0, kv_head);
  const Pages values(pool, offsets, columns, rows[token], 1, kv_head);

  const int length = positions[token] + 1, oldest = max(0, length - int(window));
  const int share = (length - oldest + gridDim.z - 1) / gridDim.z;
  const int begin = oldest + blockIdx.z * share, end = min(length, begin + share);

  Vector q[TOGETHER];
  float sum[TOGETHER][8] = {}, total[TOGETHER] = {}, highest[TOGETHER];
#pragma unroll
  for (int h = 0; h < TOGETHER; h++) {
    q[h] = loads ? head_of(query, query_token, query_head, token, first_head + h)[lane] : Vector{};
    highest[h] = LOWEST;
  }

  for (int base = begin; base < end; base += TEAMS * AHEAD) {
    Vector k[AHEAD] = {}, v[AHEAD] = {};
    bool live[AHEAD];
#pragma unroll
    for (int t = 0; t < AHEAD; t++) {
      const int position = base + t * TEAMS + team;
      const Vector* key = keys.find(position, position < end);
      const Vector* value = values.find(position, position < end);
      live[t] = key;
      if (key && loads) k[t] = key[lane], v[t] = value[lane];
    }
#pragma unroll
    for (int h = 0; h < TOGETHER; h++) {
      float score[AHEAD] = {}, high = highest[h];
#pragma unroll
      for (int t = 0; t < AHEAD; t++) {
#pragma unroll
        for (int i = 0; i < 8; i++) score[t] += q[h][i] * k[t][i];
#pragma unroll
        for (int step = LANES / 2; step; step /= 2) score[t] += __shfl_xor_sync(~0u, score[t], step);
      }
      if (softcap) {
#pragma unroll
        for (int t = 0; t < AHEAD; t++) score[t] = tanhf(score[t] * scale / softcap) * softcap / scale;
      }
#pragma unroll
      for (int t = 0; t < AHEAD; t++) {
        score[t] = live[t] ? score[t] * (scale * LOG2_E) : masked();
        high = fmaxf(high, score[t]);
      }
      const float decay = power_of_2(highest[h] - high);
      highest[h] = high;
      total[h] *= decay;
#pragma unroll
      for (int i = 0; i < 8; i++) sum[h][i] *= decay;
#pragma unroll
      for (int t = 0; t < AHEAD; t++) {
        const float weight = power_of_2(score[t] - high);
        total[h] += weight;
#pragma unroll
        for (int i = 0; i < 8; i++) sum[h][i] += weight * v[t][i];
      }
    }
  }

  __shared__ float sums[TEAMS][LANES * 8], totals[TEAMS], highs[TEAMS];
#pragma unroll
  for (int h = 0; h < TOGETHER; h++) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; i++) sums[team][lane * 8 + i] = sum[h][i];
    if (lane == 0) totals[team] = total[h], highs[team] = highest[h];
    __syncthreads();
    if (threadIdx.x < HEAD_DIM) {
      const float sink = sinks && blockIdx.z == 0 ? sinks[first_head + h] * LOG2_E : masked();
      float high = sink;
      for (int t = 0; t < TEAMS; t++) high = fmaxf(high, highs[t]);
      float all = power_of_2(sink - high), result = 0;
      for (int t = 0; t < TEAMS; t++) {
        const float weight = power_of_2(highs[t] - high);
        all += weight * totals[t];
        result += weight * sums[t][threadIdx.x];
      }
      result = all == 0 ? 0 : result / all;
      const int64 head = int64(token) * heads + first_head + h;
      if (gridDim.z == 1) {
        output[head * HEAD_DIM + threadIdx.x] = narrow(result);
      } else {
        float* own = partial + (head * gridDim.z + blockIdx.z) * (HEAD_DIM + 1);
        own[threadIdx.x] = result;
        if (threadIdx.x == 0) own[HEAD_DIM] = high + log2f(all);
      }
    }
  }
}

#endif

// Joins the splits of one head of one token. One thread for each element.
extern "C" __global__ void merge(const float* partial, int64 splits, Element* output) {
  const auto parts = reinterpret_cast<const float(*)[HEAD_DIM + 1]>(partial) + blockIdx.x * splits;
  float high = LOWEST, all = 0, result = 0;
  for (int s = 0; s < splits; s++) high = fmaxf(high, parts[s][HEAD_DIM]);
  for (int s = 0; s < splits; s++) {
    const float weight = power_of_2(parts[s][HEAD_DIM] - high);
    all += weight;
    result += weight * parts[s][threadIdx.x];
  }
  output[blockIdx.x * HEAD_DIM + threadIdx.x] = narrow(all == 0 ? 0 : result / all);
}
