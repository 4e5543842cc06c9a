// What the attention kernels share. The host defines KV_HEADS, TOKENS_PER_BLOCK, HEAD_DIM, and one
// of FLOAT32, FLOAT16 and BFLOAT16. Conversions are in PTX, so no CUDA headers need be installed.

typedef long long int64;

#ifdef FLOAT32
typedef float Element;
__device__ float widen(Element x) { return x; }
__device__ Element narrow(float x) { return x; }
#else
typedef unsigned short Element;
#ifdef FLOAT16
#define PTX_TYPE "f16"
__device__ float widen(Element x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}
#else
#define PTX_TYPE "bf16"
__device__ float widen(Element x) { return __uint_as_float(unsigned(x) << 16); }
#endif
__device__ Element narrow(float x) {
  Element rounded;
  asm("cvt.rn." PTX_TYPE ".f32 %0, %1;" : "=h"(rounded) : "f"(x));
  return rounded;
}
#endif

// Eight elements, moved in 16-byte loads and kept packed in registers.
struct alignas(16) Vector {
  unsigned words[2 * sizeof(Element)];

  __device__ float operator[](int i) const {
    if (sizeof(Element) == 4) return __uint_as_float(words[i]);
    return widen(Element(words[i / 2] >> (i % 2 * 16)));
  }
};

constexpr int VECTORS = HEAD_DIM / 8;  // in one head of one token
constexpr float LOG2_E = 1.44269504f;
// A running maximum starts here and not at -infinity, where a difference of two would be NaN.
constexpr float LOWEST = -1e30f;

__device__ float masked() { return __uint_as_float(0xff800000u); }

__device__ float power_of_2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// The K or the V pages of one row of the page table, for one head.
struct Pages {
  Element* first;
  const int* pages;

  __device__ Pages(Element* pool, const int* offsets, int columns, int row, int part, int head)
      : first(pool + head * TOKENS_PER_BLOCK * HEAD_DIM),
        pages(offsets + (2 * row + part) * columns) {}

  // Null for a token that is not wanted, or has no page.
  __device__ Vector* find(unsigned position, bool wanted = true) const {
    const int page = wanted ? __ldg(pages + position / TOKENS_PER_BLOCK) : -1;
    const int64 slot = int64(page) * (KV_HEADS * TOKENS_PER_BLOCK) + position % TOKENS_PER_BLOCK;
    return page < 0 ? nullptr : reinterpret_cast<Vector*>(first + slot * HEAD_DIM);
  }
};

__device__ const Vector* head_of(const Element* x, int64 token_stride, int64 head_stride,
                                 int token, int head) {
  return reinterpret_cast<const Vector*>(x + token * token_stride + head * head_stride);
}
