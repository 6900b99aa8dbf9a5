/* The arrays that the kernels work on. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define GAMMA UINT64_C(0x9E3779B97F4A7C15)
#define INLINE static inline __attribute__((always_inline))

enum {
    LINE_BYTES = 64,
    PREFETCH_BYTES = 1024, /* of one row; the processor sees the rest coming */
    ROWS_AHEAD = 4,
    NARROW_ROWS_AHEAD = 48, /* of up to eight bytes */
    LONG_LOOP_BYTES = 1 << 16,
};

/* An array of one or two dimensions. A row is an item of the former. */
typedef struct {
    char *data;
    size_t rows, width;
    ptrdiff_t stride;
} Array;

/* Like words, these are copied and not pointed at, as a lane has no alignment. */
typedef union {
    uint8_t of_1;
    uint16_t of_2;
    uint32_t of_4;
} Narrow;

/* A loop returns false at a position that is out of range, or if its arrays do not match. */
typedef bool Loop(const Array *arrays, uint64_t number);

INLINE char *row(Array array, size_t number) {
    return array.data + (ptrdiff_t)number * array.stride;
}

/* A negative number reads as one that is out of every range. */
INLINE uint64_t word(Array array, size_t number) {
    uint64_t value;
    memcpy(&value, row(array, number), sizeof value);
    return value;
}

INLINE void set_word(Array array, size_t number, uint64_t value) {
    memcpy(row(array, number), &value, sizeof value);
}

INLINE uint32_t id(Array ids, size_t number, size_t width) {
    Narrow value;
    memcpy(&value, row(ids, number), width == 1 || width == 2 ? width : 4);
    return width == 1 ? value.of_1 : width == 2 ? value.of_2 : value.of_4;
}

INLINE void set_id(Array ids, size_t number, size_t width, uint32_t value) {
    Narrow narrow = width == 1   ? (Narrow){.of_1 = (uint8_t)value}
                    : width == 2 ? (Narrow){.of_2 = (uint16_t)value}
                                 : (Narrow){.of_4 = value};
    memcpy(row(ids, number), &narrow, width == 1 || width == 2 ? width : 4);
}

INLINE uint64_t mix(uint64_t value) {
    value = (value ^ value >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    value = (value ^ value >> 27) * UINT64_C(0x94D049BB133111EB);
    return value ^ value >> 31;
}

INLINE uint64_t least(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

INLINE bool holds(Array bytes, uint64_t start, uint64_t length) {
    return start <= bytes.rows && length <= bytes.rows - start;
}

INLINE void prefetch(Array array, uint64_t number, size_t length) {
    if (number < array.rows)
        for (size_t at = 0; at < length && at < PREFETCH_BYTES; at += LINE_BYTES)
            __builtin_prefetch(row(array, number) + at);
}

/* Gives the compiler a constant for the usual widths, which turns a copy into one move. */
#define FOR_WIDTH(width, loop, ...)       \
    ((width) == 1   ? loop(1, __VA_ARGS__) \
     : (width) == 2 ? loop(2, __VA_ARGS__) \
     : (width) == 4 ? loop(4, __VA_ARGS__) \
     : (width) == 8 ? loop(8, __VA_ARGS__) \
                    : loop(width, __VA_ARGS__))
