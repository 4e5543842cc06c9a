// Copies blocks in one pass, whatever the two layouts. Each side is a paged pool or a packed buffer
// [block, plane, head, token, unit], where a plane is one layer's K or V, and the index space is the
// packed one. It can also sum what it reads, and then needs no target. The compiler is given UNIT,
// MAX_BLOCKS, THREADS and PER_THREAD.

using u64 = unsigned long long;

// Division by a multiplication and a shift: with five real divisions for each 16 bytes, arithmetic
// would be the limit, not memory.
struct Axis {
  unsigned size, magic, shift;

  // Takes this axis off the end of a flat index, and returns the position along it.
  __device__ unsigned pop(unsigned& index) const {
    const unsigned rest = (__umulhi(index, magic) + index) >> shift;
    const unsigned position = index - rest * size;
    index = rest;
    return position;
  }
};

struct Pool {
  char* const* planes;                                            // where block 0 of each plane is
  long long first_head, block_stride, head_stride, token_stride;  // in bytes

  __device__ UNIT* row(unsigned plane, int block, unsigned head, unsigned token) const {
    const long long offset = block * block_stride + head * head_stride + token * token_stride;
    return reinterpret_cast<UNIT*>(planes[plane] + first_head + offset);
  }
};

// A few block numbers ride in the launch itself, which saves an upload.
struct Copy {
  Pool source, target;
  Axis row, tokens, heads, planes, source_tokens;
  UNIT *packed_source, *packed_target;     // null where that side is a pool
  const int *source_table, *target_table;  // null, unless there are more than MAX_BLOCKS
  u64* checksum;
  u64 units_before;                        // in the earlier launches of this copy
  unsigned units;
  int skip, last_token;  // in the source's blocks
  alignas(8) int source_blocks[MAX_BLOCKS];
  int target_blocks[MAX_BLOCKS];

  __device__ int source_block(unsigned i) const {
    return source_table ? __ldg(source_table + i) : source_blocks[i];
  }
  __device__ int target_block(unsigned i) const {
    return target_table ? __ldg(target_table + i) : target_blocks[i];
  }
};

// checksum.py defines the checksum, and has the same weights.
constexpr unsigned PAGE_WORDS = 64, PAGE_BYTES = 4 * PAGE_WORDS;
constexpr unsigned WORDS = (sizeof(UNIT) + 3) / 4;  // in a unit; a narrow one is part of a word
constexpr unsigned TILE = THREADS * PER_THREAD;
static_assert(THREADS % PAGE_BYTES == 0, "all of a thread's units have one place in their pages");

__device__ u64 weight(u64 place) {
  u64 x = (place + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 32) * 0xD6E8FEB86659FD93;
  return (x ^ x >> 32) | 1;
}

// Adds each word, by its page's weight, to `sums`. That costs nothing unless they are used.
template <bool stores>
__device__ void move_tile(const Copy& c, unsigned tile, u64 (&sums)[WORDS]) {
  const unsigned first = tile * TILE + threadIdx.x;
  const UNIT* from[PER_THREAD];
  UNIT* to[PER_THREAD];
  UNIT values[PER_THREAD];

#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    // Threads past the end load the last unit again, and store nothing.
    const unsigned at = min(first + i * THREADS, c.units - 1);
    unsigned block = at;
    const unsigned unit = c.row.pop(block);
    const unsigned token = c.tokens.pop(block);
    const unsigned head = c.heads.pop(block);
    const unsigned plane = c.planes.pop(block);
    unsigned origin = min(max(int(block * c.tokens.size + token) + c.skip, 0), c.last_token);
    const unsigned slot = c.source_tokens.pop(origin);
    from[i] = c.packed_source
                  ? c.packed_source + at
                  : c.source.row(plane, c.source_block(origin), head, slot) + unit;
    to[i] = c.packed_target ? c.packed_target + at
                            : c.target.row(plane, c.target_block(block), head, token) + unit;
  }
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) values[i] = *from[i];
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    const bool is_inside = first + i * THREADS < c.units;
    if (stores && is_inside) *to[i] = values[i];
    const u64 page = (c.units_before + first + i * THREADS) / (PAGE_BYTES / sizeof(UNIT));
    const u64 factor = is_inside ? weight(PAGE_WORDS + page) : 0;
    unsigned words[WORDS] = {};
    memcpy(words, &values[i], sizeof(UNIT));
#pragma unroll
    for (int j = 0; j < WORDS; ++j) sums[j] += words[j] * factor;
  }
}

// A thread takes many tiles, and only then weighs its place in the page and joins its warp's sum.
template <bool stores>
__device__ void sum_tiles(const Copy& c) {
  u64 sums[WORDS] = {}, sum = 0;
  for (unsigned tile = blockIdx.x; tile * TILE < c.units; tile += gridDim.x)
    move_tile<stores>(c, tile, sums);
  const unsigned byte = (c.units_before + threadIdx.x) * sizeof(UNIT) % PAGE_BYTES;
#pragma unroll
  for (int j = 0; j < WORDS; ++j) sum += (sums[j] << byte % 4 * 8) * weight(byte / 4 + j);
#pragma unroll
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(c.checksum, sum);
}

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
KERNEL copy_blocks(const __grid_constant__ Copy c) {
  u64 unused[WORDS] = {};
  move_tile<true>(c, blockIdx.x, unused);
}
KERNEL sum_blocks(const __grid_constant__ Copy c) { sum_tiles<false>(c); }
KERNEL copy_and_sum_blocks(const __grid_constant__ Copy c) { sum_tiles<true>(c); }
