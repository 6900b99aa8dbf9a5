/* Patches from one version of some bytes to the next. portable.py says what each kernel does. */

enum { ENTRY_BYTES = 3, LONGEST_STEP = 255, COMPARED_BYTES = 64 };

/* Two bits for each pair of bytes, of which the lower is set if the pair differs. */
INLINE uint64_t changed_pairs(const char *new, const char *old, size_t count) {
    uint64_t bits = 0;
#ifdef __x86_64__
    if (count == COMPARED_BYTES) {
        for (size_t at = 0; at < COMPARED_BYTES; at += sizeof(__m128i)) {
            __m128i same = _mm_cmpeq_epi16(_mm_loadu_si128((const void *)(new + at)),
                                           _mm_loadu_si128((const void *)(old + at)));
            bits |= (uint64_t)(~_mm_movemask_epi8(same) & 0x5555) << at;
        }
        return bits;
    }
#endif
    for (size_t at = 0; at < count; at += 2)
        bits |= (uint64_t)(memcmp(new + at, old + at, 2) != 0) << at;
    return bits;
}

static bool make_patch(const Array *arrays, uint64_t Py_UNUSED(number)) {
    Array totals = arrays[0], patch = arrays[1], new = arrays[2], old = arrays[3];
    size_t size = 0, last = -1;
    if (new.rows != old.rows || new.rows % 2)
        return false;
    set_word(totals, 0, patch.rows + 1);
    for (size_t at = 0; at < new.rows; at += COMPARED_BYTES) {
        uint64_t bits = changed_pairs(row(new, at), row(old, at), least(new.rows - at, COMPARED_BYTES));
        for (; bits; bits &= bits - 1) {
            size_t pair = (at + __builtin_ctzll(bits)) / 2;
            do {
                if (patch.rows - size < ENTRY_BYTES)
                    return true;
                uint8_t step = least(pair - last, LONGEST_STEP);
                patch.data[size] = step;
                memcpy(patch.data + size + 1, new.data + 2 * (last += step), 2);
                size += ENTRY_BYTES;
            } while (last != pair);
        }
    }
    set_word(totals, 0, size);
    return true;
}

static bool apply_patch(const Array *arrays, uint64_t Py_UNUSED(number)) {
    Array data = arrays[0], patch = arrays[1];
    if (patch.rows % ENTRY_BYTES)
        return false;
    for (size_t at = 0, pair = -1; at < patch.rows; at += ENTRY_BYTES) {
        if ((pair += (uint8_t)patch.data[at]) >= data.rows / 2)
            return false;
        memcpy(data.data + 2 * pair, patch.data + at + 1, 2);
    }
    return true;
}
