/* Checksums of byte ranges. portable.py says what each kernel does. */

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum {
    PAGE_BYTES = 512,
    WORD_BYTES = 4,
    PAGE_WORDS = PAGE_BYTES / WORD_BYTES,
    STREAM_BYTES = 2048, /* are copied, and then summed while they are still in the nearest cache */
};

static uint32_t word_factors[PAGE_WORDS + 1]; /* a vector load reads one past the last */

INLINE uint64_t sum_words(const char *bytes, size_t first, size_t count) {
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t value;
        memcpy(&value, bytes + i * WORD_BYTES, WORD_BYTES);
        sum += (uint64_t)value * word_factors[first + i];
    }
    return sum;
}

INLINE uint64_t sum_byte(const char *byte, size_t at) {
    return ((uint64_t)(uint8_t)*byte << 8 * (at % WORD_BYTES)) * word_factors[at / WORD_BYTES];
}

/* Of the bytes from `at` to `end` within a page. */
INLINE uint64_t sum_part(const char *bytes, size_t at, size_t end) {
    uint64_t sum = 0;
    for (; at % WORD_BYTES && at < end; at++)
        sum += sum_byte(bytes++, at);
    for (; end % WORD_BYTES && at < end; end--)
        sum += sum_byte(bytes + (end - 1 - at), end - 1);
    return sum + sum_words(bytes, at / WORD_BYTES, (end - at) / WORD_BYTES);
}

typedef uint64_t SumPage(const char *bytes, char *copy);

INLINE uint64_t sum_page_plainly(const char *bytes, char *copy) {
    return sum_words(copy ? memcpy(copy, bytes, PAGE_BYTES) : bytes, 0, PAGE_WORDS);
}

/* Also adds the share of each page to `sums`, and copies the bytes to `copy`, if those are given.
 * The sum is of what was copied, even if the bytes change meanwhile. */
INLINE uint64_t sum_bytes_by(SumPage *sum_page, const char *bytes, uint64_t position, size_t length,
                             char *sums, char *copy) {
    uint64_t total = 0;
    while (length) {
        size_t at = position % PAGE_BYTES, count = least(length, PAGE_BYTES - at);
        uint64_t before, sum = count == PAGE_BYTES
                                   ? sum_page(bytes, copy)
                                   : sum_part(copy ? memcpy(copy, bytes, count) : bytes, at, at + count);
        total += sum *= mix(position / PAGE_BYTES + GAMMA) | 1;
        if (sums) {
            memcpy(&before, sums, sizeof before);
            sum += before;
            memcpy(sums, &sum, sizeof sum);
            sums += sizeof sum;
        }
        if (copy)
            copy += count;
        bytes += count, position += count, length -= count;
    }
    return total;
}

typedef uint64_t SumBytes(const char *bytes, uint64_t position, size_t length, char *sums, char *copy);
static SumBytes *sum_bytes = NULL;

static uint64_t sum_bytes_plainly(const char *bytes, uint64_t position, size_t length, char *sums,
                                  char *copy) {
    return sum_bytes_by(sum_page_plainly, bytes, position, length, sums, copy);
}

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2")))

AVX2 INLINE uint64_t sum_page_with_avx2(const char *bytes, char *copy) {
    __m256i even = _mm256_setzero_si256(), odd = even;
    for (size_t at = 0; at < PAGE_BYTES; at += sizeof even) {
        const uint32_t *factors = word_factors + at / WORD_BYTES;
        __m256i words = _mm256_loadu_si256((const void *)(bytes + at));
        if (copy)
            _mm256_storeu_si256((void *)(copy + at), words);
        even += _mm256_mul_epu32(words, _mm256_loadu_si256((const void *)factors));
        words = _mm256_srli_epi64(words, 32);
        odd += _mm256_mul_epu32(words, _mm256_loadu_si256((const void *)(factors + 1)));
    }
    even += odd;
    return (uint64_t)even[0] + even[1] + even[2] + even[3];
}

AVX2 static uint64_t sum_bytes_with_avx2(const char *bytes, uint64_t position, size_t length,
                                         char *sums, char *copy) {
    return sum_bytes_by(sum_page_with_avx2, bytes, position, length, sums, copy);
}
#endif

static void prepare_checksums(void) {
    for (uint64_t i = 0; i < PAGE_WORDS; i++)
        word_factors[i] = (uint32_t)(mix((i + 1) * GAMMA) >> 32) | 1;
    sum_bytes = sum_bytes_plainly;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        sum_bytes = sum_bytes_with_avx2;
#endif
}

/* A copy that bypasses the caches, and so does not first read the memory that it overwrites. */
INLINE void stream(char *to, const char *from, size_t length) {
#ifdef __x86_64__
    if ((uintptr_t)to % LINE_BYTES == 0 && length == STREAM_BYTES) {
        for (size_t at = 0; at < STREAM_BYTES; at += sizeof(__m128i))
            _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
        return;
    }
#endif
    memcpy(to, from, length);
}

INLINE uint64_t page_count(uint64_t position, uint64_t length) {
    return length ? (position % PAGE_BYTES + length - 1) / PAGE_BYTES + 1 : 0;
}

static bool sum_pages(const Array *arrays, uint64_t position) {
    Array totals = arrays[0], data = arrays[1], sums = arrays[2], copy = arrays[3];
    uint64_t total = 0;
    if (sums.rows < page_count(position, data.rows) || (sums.rows > 1 && sums.stride != 8) ||
        (copy.rows && copy.rows != data.rows))
        return false;
    for (size_t summed = 0, copied = 0, count; summed < data.rows; summed += count) {
        size_t at = position % PAGE_BYTES + summed;
        count = least(data.rows - summed, STREAM_BYTES - at % PAGE_BYTES);
        for (size_t size; copied < least(summed + count, copy.rows); copied += size) {
            char *to = row(copy, copied);
            size = least(copy.rows - copied, STREAM_BYTES - (uintptr_t)to % LINE_BYTES);
            stream(to, row(data, copied), size);
        }
        total += sum_bytes(row(data, summed), position + summed, count, row(sums, at / PAGE_BYTES), NULL);
    }
#ifdef __x86_64__
    _mm_sfence();
#endif
    set_word(totals, 0, total);
    return true;
}

static bool sum_ranges(const Array *arrays, uint64_t Py_UNUSED(number)) {
    Array totals = arrays[0], data = arrays[1], at = arrays[2], positions = arrays[3];
    Array lengths = arrays[4];
    uint64_t total = 0;
    if (at.rows != lengths.rows || positions.rows != lengths.rows)
        return false;
    for (size_t i = 0; i < lengths.rows; i++) {
        if (!holds(data, word(at, i), word(lengths, i)))
            return false;
        total += sum_bytes(row(data, word(at, i)), word(positions, i), word(lengths, i), NULL, NULL);
    }
    set_word(totals, 0, total);
    return true;
}
