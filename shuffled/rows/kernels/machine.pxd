# These are the instructions and calls that Cython has no portable name for.

from cpython.pystate cimport PyThreadState
from libc.stdint cimport uint64_t

cdef extern from "Python.h":
    PyThreadState *PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState *thread)

cdef extern from * nogil:
    """
    #include <fcntl.h>
    #include <stdint.h>
    #include <string.h>

    #ifdef __x86_64__
    #include <cpuid.h>
    #include <immintrin.h>
    static int has_avx2(void) {
        const unsigned features = bit_AVX2 | bit_BMI | bit_BMI2, vector_registers = 6;
        unsigned a, b, c, d;
        if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE))
            return 0;
        __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
        if ((a & vector_registers) != vector_registers)
            return 0;
        return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & features) == features;
    }
    #define stream_16_bytes(to, from) \
        _mm_stream_si128((__m128i *)(to), _mm_loadu_si128((const __m128i *)(from)))
    #define finish_streaming() _mm_sfence()
    #else
    #define has_avx2() 0
    #define stream_16_bytes(to, from) memcpy(to, from, 16)
    #define finish_streaming() ((void)0)
    #endif

    #if defined(__x86_64__) && defined(__AVX2__)
    typedef uint64_t Vector __attribute__((vector_size(32)));
    #define multiply_low_halves(a, b) ((Vector)_mm256_mul_epu32((__m256i)(a), (__m256i)(b)))
    #elif defined(__x86_64__)
    typedef uint64_t Vector __attribute__((vector_size(16)));
    #define multiply_low_halves(a, b) ((Vector)_mm_mul_epu32((__m128i)(a), (__m128i)(b)))
    #else
    typedef uint64_t Vector;
    #define multiply_low_halves(a, b) ((uint64_t)(uint32_t)(a) * (uint32_t)(b))
    #endif

    typedef unsigned char Chars __attribute__((vector_size(sizeof(Vector))));
    #define CHARS_AT_ONCE ((int)sizeof(Chars))
    #if defined(__x86_64__) && defined(__AVX2__)
    #define top_bits(chars) (uint32_t)_mm256_movemask_epi8((__m256i)(chars))
    #elif defined(__x86_64__)
    #define top_bits(chars) (uint32_t)_mm_movemask_epi8((__m128i)(chars))
    #else
    #define top_bits(chars) (((uint64_t)(chars) & 0x8080808080808080) * 0x2040810204081 >> 56)
    #endif
    static inline uint64_t bits_of(const void *at, uint8_t a, uint8_t b, uint8_t c) {
        Chars chars;
        memcpy(&chars, at, sizeof chars);
        return top_bits((chars == a) | (chars == b) | (chars == c));
    }
    static inline uint64_t bits_of_non_digits(const void *at) {
        Chars chars;
        memcpy(&chars, at, sizeof chars);
        return top_bits(chars - '0' > 9);
    }

    #ifdef POSIX_FADV_WILLNEED
    #define read_ahead(file, at, length) posix_fadvise(file, at, length, POSIX_FADV_WILLNEED)
    #else
    #define read_ahead(file, at, length) ((void)0)
    #endif
    """
    # This asks for each feature that setup.py turns on for the build `_avx2`, and whether the
    # system saves the vector registers. With Zig, `__builtin_cpu_supports` can deny what is there.
    bint has_avx2()

    # A `Vector` is as many 64-bit words as one instruction takes on x86-64, and one word elsewhere.
    # `+` and `>>` act on each word. The product is of the low 32 bits of each, and has 64 bits.
    ctypedef uint64_t Vector
    Vector multiply_low_halves(Vector a, Vector b)

    # These look at `CHARS_AT_ONCE` bytes, and give a bit for each that is of the kind.
    enum: CHARS_AT_ONCE
    uint64_t bits_of(const void *at, unsigned char a, unsigned char b, unsigned char c)
    uint64_t bits_of_non_digits(const void *at)

    # This copy bypasses the caches. Its target is aligned to 16 bytes, and other threads are sure
    # to see it only after `finish_streaming`.
    void stream_16_bytes(void *target, const void *source)
    void finish_streaming()

    # These two only give a hint, so a wrong place does no harm.
    void prefetch "__builtin_prefetch" (const void *address)
    void read_ahead(int file, uint64_t at, uint64_t length)

    # The zeros of the word 0 cannot be counted.
    unsigned int leading_zeros "__builtin_clzll" (uint64_t word)
    unsigned int trailing_zeros "__builtin_ctzll" (uint64_t word)
    uint64_t swap_bytes "__builtin_bswap64" (uint64_t word)
