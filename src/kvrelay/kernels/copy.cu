// Copies between a paged pool and a packed buffer [block, plane, head, token, unit], where a plane
// is one layer's K or V. The compiler is given UNIT, GATHER, MAX_BLOCKS, THREADS and PER_THREAD.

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

struct Shape {
  long long block_stride, head_stride, token_stride, first_head;  // of the pool, in units
  Axis row, tokens, heads, planes;                                // of the packed buffer
  Axis pool_tokens;
};

// Block numbers ride in the launch itself, so nothing is uploaded and nothing has to be kept alive.
struct Blocks {
  int ids[MAX_BLOCKS];
};

extern "C" __global__ void __launch_bounds__(THREADS)
    copy_blocks(UNIT* const* __restrict__ planes, UNIT* __restrict__ packed, long long units,
                long long skip, long long last_token, const __grid_constant__ Shape shape,
                const __grid_constant__ Blocks blocks) {
  const unsigned first = blockIdx.x * THREADS * PER_THREAD + threadIdx.x;
  UNIT* paged[PER_THREAD];
  UNIT values[PER_THREAD];

#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    // Threads past the end load the last unit again, and store nothing.
    const unsigned at = min(first + i * THREADS, unsigned(units) - 1);
    unsigned index = at;
    const unsigned unit = shape.row.pop(index);
    const unsigned token = shape.tokens.pop(index);
    const unsigned head = shape.heads.pop(index);
    const unsigned plane = shape.planes.pop(index);
    unsigned block = min(max(int(index * shape.tokens.size + token) + int(skip), 0), int(last_token));
    const unsigned slot = shape.pool_tokens.pop(block);
    paged[i] = planes[plane] + shape.first_head + blocks.ids[block] * shape.block_stride +
               head * shape.head_stride + slot * shape.token_stride + unit;
    values[i] = GATHER ? *paged[i] : packed[at];
  }

#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    const unsigned at = first + i * THREADS;
    if (at < unsigned(units)) (GATHER ? packed[at] : *paged[i]) = values[i];
  }
}
