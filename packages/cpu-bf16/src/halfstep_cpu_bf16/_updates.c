/* The rules of halfstep's bf16 updates, with its noise, in one pass over memory.
 *
 * Each loop is plain enough for the compiler to vectorize. It is built without fused
 * multiply-adds, so that a result depends neither on the CPU nor on the number of threads.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint16_t bf16;
#define INLINE static inline __attribute__((always_inline))

/* In the order of the fields in rules.py. */
typedef struct { float factor, sign, l2; } Slope;
typedef struct {
    Slope slope;
    float shrink, mean_rate, square_rate, step_size, root_correction, eps;
} Adam;
typedef struct { Slope slope; float lr, momentum, gain, of_velocity, of_slope; } Sgd;

INLINE float widen(bf16 value) {
    uint32_t bits = (uint32_t)value << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

INLINE bf16 narrow(float value, uint32_t noise) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (value != value ? 0x7FC00000u : bits + noise) >> 16;
}

INLINE uint32_t hash(uint32_t x) {
    x *= 0x2C1B3C6Du;
    x = (x ^ (x & 0x7FFF8000u) >> 15) * 0x297A2D39u;
    return (x & 0x7FFF8000u) >> 15;
}

/* Also stores the true gradient. */
INLINE float slope_at(float weight, bf16 *gradient, Slope at, uint32_t noise) {
    float scaled = widen(*gradient) * at.factor;
    *gradient = narrow(scaled, noise);
    return scaled * at.sign + (at.l2 != 0 ? weight * at.l2 : -0.0f);
}

INLINE void adam_block(bf16 *restrict w, bf16 *restrict g, bf16 *restrict m, bf16 *restrict v,
                       bf16 *restrict top, int has_top, Adam at, uint32_t key, int count) {
    for (int i = 0; i < count; i++) {
        uint32_t noise = hash(key + i);
        float weight = widen(w[i]), mean = widen(m[i]), square = widen(v[i]);
        float slope = slope_at(weight, g + i, at.slope, noise);
        mean += (slope - mean) * at.mean_rate;
        square += (slope * slope - square) * at.square_rate;
        m[i] = narrow(mean, noise);
        v[i] = narrow(square, noise);
        if (has_top) {
            square = widen(top[i]) > square ? widen(top[i]) : square;
            top[i] = narrow(square, noise);
        }
        float step = mean * at.step_size / (sqrtf(square) * at.root_correction + at.eps);
        w[i] = narrow(weight * at.shrink - step, noise);
    }
}

INLINE void sgd_block(bf16 *restrict w, bf16 *restrict g, bf16 *restrict v, int has_velocity,
                      Sgd at, uint32_t key, int count) {
    for (int i = 0; i < count; i++) {
        uint32_t noise = hash(key + i);
        float weight = widen(w[i]);
        float step = slope_at(weight, g + i, at.slope, noise);
        if (has_velocity) {
            float velocity = widen(v[i]) * at.momentum + step * at.gain;
            v[i] = narrow(velocity, noise);
            step = velocity * at.of_velocity + step * at.of_slope;
        }
        w[i] = narrow(weight - step * at.lr, noise);
    }
}

INLINE void add_block(bf16 *total, const bf16 *term, uint32_t key, int count) {
    for (int i = 0; i < count; i++)
        total[i] = narrow(widen(total[i]) + widen(term[i]), hash(key + i));
}

INLINE void assign_block(bf16 *restrict target, const float *restrict source, uint32_t key,
                         int count) {
    for (int i = 0; i < count; i++) target[i] = narrow(source[i], hash(key + i));
}

enum { BLOCK = 16384 };
#define T(index) ((bf16 *)tensors[index] + start)
#define RULE(name, call)                                                                     \
    void name(void **tensors, const void *scalars, int64_t size, uint32_t first, int threads) { \
        _Pragma("omp parallel for num_threads(threads) if (size > 2 * BLOCK)")               \
        for (int64_t start = 0; start < size; start += BLOCK) {                              \
            int count = size - start < BLOCK ? size - start : BLOCK;                         \
            uint32_t key = first + (uint32_t)start;                                          \
            call;                                                                            \
        }                                                                                    \
    }

RULE(adam, adam_block(T(0), T(1), T(2), T(3), 0, 0, *(const Adam *)scalars, key, count))
RULE(amsgrad, adam_block(T(0), T(1), T(2), T(3), T(4), 1, *(const Adam *)scalars, key, count))
RULE(sgd, sgd_block(T(0), T(1), 0, 0, *(const Sgd *)scalars, key, count))
RULE(momentum, sgd_block(T(0), T(1), T(2), 1, *(const Sgd *)scalars, key, count))
RULE(add, add_block(T(0), T(1), key, count))
RULE(assign, assign_block(T(0), (const float *)tensors[1] + start, key, count))
