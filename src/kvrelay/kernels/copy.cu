// Copies blocks in one pass, whatever the two layouts. Each side is a paged pool or a packed buffer
// [block, plane, head, token, unit], where a plane is one layer's K or V, and the index space is the
// packed one. The compiler is given UNIT, MAX_BLOCKS, THREADS and PER_THREAD.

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

extern "C" __global__ void __launch_bounds__(THREADS) copy_blocks(const __grid_constant__ Copy c) {
  const unsigned first = blockIdx.x * THREADS * PER_THREAD + threadIdx.x;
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
  for (int i = 0; i < PER_THREAD; ++i)
    if (first + i * THREADS < c.units) *to[i] = values[i];
}
