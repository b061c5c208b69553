/* A bf16 matrix product for AVX2 and AVX-512, which adds in fp32.
 *
 * Any fast product first copies its operands, block by block, into an order that suits the cache.
 * This one widens them in that same copy, and rounds each tile of the result as it is finished. So
 * the casts around an fp32 product cost no pass over memory, and no temporary of a tensor's size.
 */
#if defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint16_t bf16;
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define PARTS(size, part) (((size) + (part) - 1) / (part))

/* The sums of ROWS x COLUMNS results stay in registers. A strip of the right operand stays in the
 * first cache, and a block of the left one in the second. */
#ifdef __AVX512F__
enum { ROWS = 8, COLUMNS = 32, DEPTH = 192, MARGIN = 0 };
#define WIDE(operation) _mm512_##operation##_ps
#else
enum { ROWS = 6, COLUMNS = 16, DEPTH = 256, MARGIN = 2 };
#define WIDE(operation) _mm256_##operation##_ps
#endif
enum { HALF = COLUMNS / 2, TILE_ROWS = 264, TILE_COLUMNS = 1024, AT_ONCE = 64 };
typedef __typeof__(WIDE(setzero)()) Register;
enum { LEFT_FLOATS = TILE_ROWS * DEPTH + 16, RIGHT_FLOATS = AT_ONCE * DEPTH };

/* Element (i, p) is at `values[i * outer + p * inner]`, where p is the summed index. */
typedef struct { const bf16 *values; int64_t outer, inner; } Operand;

INLINE __m256 widen8(const bf16 *values) {
    __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)values));
    return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
}

INLINE float widen(bf16 value) {
    return _mm_cvtss_f32(_mm_castsi128_ps(_mm_cvtsi32_si128((uint32_t)value << 16)));
}

/* To nearest, and ties to even. */
INLINE __m256i narrow8(__m256 values) {
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i sum = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF)));
    return _mm256_srli_epi32(sum, 16); /* a NaN from bf16 operands has no low bits to carry */
}

/* Reads 8 lines of 16 neighbours along p, and writes 16 rows of 8, `width` floats apart. */
INLINE void transpose(const bf16 *from, int64_t outer, int lines, float *to, int width) {
    __m256 a[8], b[8];
    for (int i = 0; i < 8; i++)
        a[i] = i < lines ? _mm256_loadu_ps((const float *)(from + i * outer)) : _mm256_setzero_ps();
    for (int i = 0; i < 8; i += 2) {
        b[i] = _mm256_unpacklo_ps(a[i], a[i + 1]);
        b[i + 1] = _mm256_unpackhi_ps(a[i], a[i + 1]);
    }
    for (int i = 0; i < 4; i++) {
        int at = i / 2 * 4 + i % 2, target = i / 2 * 4 + i % 2 * 2;
        a[target] = _mm256_shuffle_ps(b[at], b[at + 2], 0x44);
        a[target + 1] = _mm256_shuffle_ps(b[at], b[at + 2], 0xEE);
    }
    for (int i = 0; i < 8; i++) {
        __m256i pairs = _mm256_castps_si256(i < 4 ? _mm256_permute2f128_ps(a[i], a[i + 4], 0x20)
                                                  : _mm256_permute2f128_ps(a[i - 4], a[i], 0x31));
        __m256i upper = _mm256_and_si256(pairs, _mm256_set1_epi32(-0x10000));
        _mm256_storeu_si256((__m256i *)(to + 2 * i * width), _mm256_slli_epi32(pairs, 16));
        _mm256_storeu_si256((__m256i *)(to + (2 * i + 1) * width), upper);
    }
}

/* Widens `count` lines into strips of `width` lines, each strip in the order of p. Stores are 8
 * wide. What they spill past a strip of 6 is written over next, or lands in the strips' margin. */
INLINE void pack(Operand from, int count, int depth, float *to, const int width) {
    const int step = MIN(width, 8), size = depth * width + (width < 8 ? 2 : 0);
    int lines = 0, done = 0;
    if (from.inner == 1) {
        lines = count / width * width, done = depth / 16 * 16;
        for (int i = 0; i < lines; i += step) {
            float *strip = to + i / width * size + i % width;
            for (int p = 0; p < done; p += 16) {
                for (int line = 0; line < step && p % 32 == 0; line++)
                    __builtin_prefetch(from.values + (i + step + line) * from.outer + p);
                const bf16 *corner = from.values + i * from.outer + p;
                transpose(corner, from.outer, step, strip + p * width, width);
            }
        }
    } else if (from.outer == 1) {
        lines = (count - (8 - step)) / width * width, done = depth;
        for (int p = 0; p < depth; p++) {
            const bf16 *row = from.values + p * from.inner;
            for (int i = 0; i < lines + 31; i += 32) __builtin_prefetch(row + 8 * from.inner + i);
            for (int i = 0; i < lines; i += step)
                _mm256_storeu_ps(to + i / width * size + p * width + i % width, widen8(row + i));
        }
    }
    for (int i = done < depth ? 0 : lines; i < PARTS(count, width) * width; i++)
        for (int p = i < lines ? done : 0; p < depth; p++)
            to[i / width * size + p * width + i % width] =
                i < count ? widen(from.values[i * from.outer + p * from.inner]) : 0;
}

INLINE void multiply(const float *left, const float *right, int depth, float *sums, int first) {
    Register sum[ROWS][2];
    for (int i = 0; i < ROWS; i++) {
        sum[i][0] = sum[i][1] = WIDE(setzero)();
        for (int j = 0; j < COLUMNS; j += 16) __builtin_prefetch(sums + i * COLUMNS + j);
    }
#pragma GCC unroll 4
    for (int p = 0; p < depth; p++, left += ROWS, right += COLUMNS) {
        Register low = WIDE(load)(right), high = WIDE(load)(right + HALF);
#pragma GCC unroll 8
        for (int i = 0; i < ROWS; i++) {
            Register factor = WIDE(set1)(left[i]);
            sum[i][0] = WIDE(fmadd)(factor, low, sum[i][0]);
            sum[i][1] = WIDE(fmadd)(factor, high, sum[i][1]);
        }
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * ROWS; i++) {
        Register before = first ? WIDE(setzero)() : WIDE(load)(sums + HALF * i);
        WIDE(store)(sums + HALF * i, WIDE(add)(before, sum[i / 2][i % 2]));
    }
}

/* Writes at most 16 columns. */
INLINE void finish(const float *sums, const bf16 *bias, bf16 *to, int64_t stride, int rows,
                   int columns) {
    bf16 offsets[16] = {0};
    if (bias) memcpy(offsets, bias, columns * sizeof(bf16));
    for (int i = 0; i < rows; i++, sums += COLUMNS) {
        __m256i low = narrow8(_mm256_add_ps(_mm256_load_ps(sums), widen8(offsets)));
        __m256i high = narrow8(_mm256_add_ps(_mm256_load_ps(sums + 8), widen8(offsets + 8)));
        __m256i row = _mm256_permute4x64_epi64(_mm256_packus_epi32(low, high), 0xD8);
        if (columns == 16) _mm256_storeu_si256((__m256i *)(to + i * stride), row);
        else memcpy(to + i * stride, &row, columns * sizeof(bf16));
    }
}

INLINE Operand from(Operand whole, int64_t line, int64_t p) {
    return (Operand){whole.values + line * whole.outer + p * whole.inner, whole.outer, whole.inner};
}

static void tile(Operand left, Operand right, const bf16 *bias, bf16 *out, int64_t stride, int rows,
                 int columns, int64_t k, float *memory) {
    float *strips = memory, *all_sums = strips + RIGHT_FLOATS;
    float *block = all_sums + TILE_ROWS * TILE_COLUMNS;
    int64_t step = PARTS(PARTS(k, PARTS(k, DEPTH)), 16) * 16;
    for (int64_t p = 0; p < k; p += step) {
        int depth = MIN(step, k - p);
        float *sums = all_sums;
        pack(from(left, 0, p), rows, depth, block, ROWS);
        for (int j = 0; j < columns; j += COLUMNS) {
            if (j % AT_ONCE == 0)
                pack(from(right, j, p), MIN(AT_ONCE, columns - j), depth, strips, COLUMNS);
            for (int i = 0; i < rows; i += ROWS, sums += step < k ? ROWS * COLUMNS : 0) {
                bf16 *to = out + i * stride + j;
                int last = p + depth == k, count = MIN(ROWS, rows - i);
                for (int row = 0; last && row < count; row++) __builtin_prefetch(to + row * stride);
                const float *strip = block + i / ROWS * (depth * ROWS + MARGIN);
                multiply(strip, strips + j % AT_ONCE * depth, depth, sums, p == 0);
                for (int at = 0; last && at < MIN(COLUMNS, columns - j); at += 16)
                    finish(sums + at, bias ? bias + j + at : 0, to + at, stride, count,
                           MIN(16, columns - j - at));
            }
        }
    }
}

/* out = left @ right + bias. `sizes` is m, n, k and then both operands' strides, outer first.
 * Returns whether it failed for lack of memory. */
int matmul(const bf16 *left, const bf16 *right, const bf16 *bias, bf16 *out, const int64_t *sizes,
           int threads) {
    int64_t m = sizes[0], n = sizes[1], k = sizes[2];
    Operand a = {left, sizes[3], sizes[4]}, b = {right, sizes[5], sizes[6]};
    /* Every thread gets as many tiles, and they are as near to square as that allows. */
    int64_t down = PARTS(m, TILE_ROWS), across = PARTS(n, TILE_COLUMNS);
    while (down * across % threads && down * across < 8 * threads)
        m / down > n / across ? down++ : across++;
    int rows = PARTS(PARTS(m, down), ROWS) * ROWS;
    int columns = PARTS(PARTS(n, across), COLUMNS) * COLUMNS, failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        size_t floats = RIGHT_FLOATS + TILE_ROWS * TILE_COLUMNS + LEFT_FLOATS + 2 * TILE_ROWS;
        float *memory = aligned_alloc(64, PARTS(floats * sizeof(float), 64) * 64);
        failed = !memory;
#pragma omp for schedule(dynamic) nowait
        for (int64_t at = 0; at < down * across; at++) {
            int64_t i = at % down * rows, j = at / down * columns;
            if (memory && i < m && j < n)
                tile(from(a, i, 0), from(b, j, 0), bias ? bias + j : 0, out + i * n + j, n,
                     MIN(rows, m - i), MIN(columns, n - j), k, memory);
        }
        free(memory);
    }
    return failed;
}
#endif
