/* Hashing, sorting and copying rows. portable.py says what each kernel does. */

INLINE bool hash_words_as(size_t width, Array ids, Array words, uint64_t partitions) {
    for (size_t i = 0; i < ids.rows; i++)
        set_id(ids, i, width, (uint32_t)((mix(word(words, i) + GAMMA) >> 32) * partitions >> 32));
    return true;
}

static bool hash_words(const Array *arrays, uint64_t partitions) {
    Array ids = arrays[0], words = arrays[1];
    return ids.rows == words.rows && FOR_WIDTH(ids.width, hash_words_as, ids, words, partitions);
}

/* Up to eight bytes, of which `readable` may be looked at. */
INLINE uint64_t little_endian(const char *bytes, size_t count, size_t readable) {
    uint64_t value = 0;
    if (readable >= 8)
        memcpy(&value, bytes, 8);
    else
        memcpy(&value, bytes, readable);
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    value = __builtin_bswap64(value);
#endif
    return count >= 8 ? value : value & ((UINT64_C(1) << 8 * count) - 1);
}

static bool hash_strings(const Array *arrays, uint64_t Py_UNUSED(number)) {
    Array words = arrays[0], data = arrays[1], offsets = arrays[2];
    if (offsets.rows != words.rows + 1)
        return false;
    for (size_t i = 0; i < words.rows; i++) {
        uint64_t start = word(offsets, i), end = word(offsets, i + 1), sum = end - start;
        if (!holds(data, start, end - start))
            return false;
        for (uint64_t at = start, salt = GAMMA; at < end; at += 8, salt += GAMMA)
            sum += mix(little_endian(row(data, at), end - at, data.rows - at) + salt);
        set_word(words, i, mix(sum));
    }
    return true;
}

INLINE bool add_up_as(size_t width, Array offsets, Array lengths) {
    uint64_t total = 0;
    set_word(offsets, 0, 0);
    for (size_t i = 0; i < lengths.rows; i++)
        set_word(offsets, i + 1, total += width == 8 ? word(lengths, i) : id(lengths, i, width));
    return true;
}

static bool add_up(const Array *arrays, uint64_t Py_UNUSED(number)) {
    Array offsets = arrays[0], lengths = arrays[1];
    return offsets.rows == lengths.rows + 1 &&
           FOR_WIDTH(lengths.width, add_up_as, offsets, lengths);
}

/* A counting sort, in which `firsts[id + 1]` moves from the start of that id to its end. */
INLINE bool rank_as(size_t width, Array places, Array firsts, Array ids) {
    for (size_t i = 0; i < firsts.rows; i++)
        set_word(firsts, i, 0);
    for (size_t i = 0; i < ids.rows; i++) {
        size_t slot = (size_t)id(ids, i, width) + 1;
        if (slot >= firsts.rows)
            return false;
        set_word(firsts, slot, word(firsts, slot) + 1);
    }
    for (uint64_t i = 0, total = 0; i < firsts.rows; i++) {
        uint64_t count = word(firsts, i);
        set_word(firsts, i, total);
        total += count;
    }
    for (size_t i = 0; i < ids.rows; i++) {
        size_t slot = (size_t)id(ids, i, width) + 1;
        if (slot >= firsts.rows)
            return false;
        uint64_t place = word(firsts, slot);
        set_word(places, i, place);
        set_word(firsts, slot, place + 1);
    }
    return true;
}

static bool rank(const Array *arrays, uint64_t Py_UNUSED(number)) {
    Array places = arrays[0], firsts = arrays[1], ids = arrays[2];
    return places.rows == ids.rows && FOR_WIDTH(ids.width, rank_as, places, firsts, ids);
}

INLINE bool take_as(size_t width, Array target, Array source, Array at) {
    for (size_t i = 0; i < at.rows; i++) {
        uint64_t number = word(at, i);
        if (number >= source.rows)
            return false;
        size_t ahead = i + (width > 8 ? ROWS_AHEAD : NARROW_ROWS_AHEAD);
        if (ahead < at.rows)
            prefetch(source, word(at, ahead), width);
        memcpy(row(target, i), row(source, number), width);
    }
    return true;
}

static bool take(const Array *arrays, uint64_t Py_UNUSED(number)) {
    Array target = arrays[0], source = arrays[1], at = arrays[2];
    return target.rows == at.rows && target.width == source.width &&
           FOR_WIDTH(target.width, take_as, target, source, at);
}

INLINE bool scatter_as(size_t width, Array target, Array source, Array to) {
    for (size_t i = 0; i < to.rows; i++) {
        uint64_t number = word(to, i);
        if (number >= target.rows)
            return false;
        if (width <= 8) /* after a sort, the next line is the one that its partition needs next */
            prefetch(target, number + LINE_BYTES / 8, 1);
        else if (i + ROWS_AHEAD < to.rows)
            prefetch(target, word(to, i + ROWS_AHEAD), width);
        memcpy(row(target, number), row(source, i), width);
    }
    return true;
}

static bool scatter(const Array *arrays, uint64_t Py_UNUSED(number)) {
    Array target = arrays[0], source = arrays[1], to = arrays[2];
    return source.rows == to.rows && target.width == source.width &&
           FOR_WIDTH(target.width, scatter_as, target, source, to);
}

static bool copy_ranges(const Array *arrays, uint64_t Py_UNUSED(number)) {
    Array target = arrays[0], to = arrays[1], source = arrays[2], at = arrays[3];
    Array lengths = arrays[4];
    if (to.rows != lengths.rows || at.rows != lengths.rows)
        return false;
    for (size_t i = 0; i < lengths.rows; i++) {
        uint64_t into = word(to, i), from = word(at, i), length = word(lengths, i);
        if (length == 0)
            continue;
        if (!holds(target, into, length) || !holds(source, from, length))
            return false;
        if (i + ROWS_AHEAD < lengths.rows) {
            size_t ahead = i + ROWS_AHEAD;
            prefetch(target, word(to, ahead), word(lengths, ahead));
            prefetch(source, word(at, ahead), word(lengths, ahead));
        }
        memcpy(row(target, into), row(source, from), length);
    }
    return true;
}

/* Short ranges are copied in whole steps, where what that overwrites is yet to be filled. */
INLINE void copy_with_room(char *to, const char *from, size_t length, size_t room) {
    enum { STEP_BYTES = 32, SHORT_BYTES = 256 };
    size_t at = 0;
    if (length > SHORT_BYTES || room < length + STEP_BYTES)
        memcpy(to, from, length);
    else
        do
            memcpy(to + at, from + at, STEP_BYTES);
        while ((at += STEP_BYTES) < length);
}

INLINE bool deal_as(size_t id_width, const Array *arrays, uint64_t width) {
    Array target = arrays[0], firsts = arrays[1], cursors = arrays[2], source = arrays[3];
    Array offsets = arrays[4], ids = arrays[5];
    for (size_t i = 0; i < firsts.rows; i++)
        set_word(firsts, i, 0);
    for (size_t i = 0; i < ids.rows; i++) {
        size_t slot = (size_t)id(ids, i, id_width) + 1;
        if (slot >= firsts.rows)
            return false;
        set_word(firsts, slot, word(firsts, slot) + word(offsets, i + 1) - word(offsets, i));
    }
    for (uint64_t i = 0, total = 0; i < firsts.rows; i++) {
        set_word(firsts, i, total += word(firsts, i));
        set_word(cursors, i, total * width);
    }
    for (size_t i = 0; width && i < ids.rows; i++) {
        size_t slot = id(ids, i, id_width);
        if (slot + 1 >= firsts.rows)
            return false;
        uint64_t from = word(offsets, i) * width, length = word(offsets, i + 1) * width - from;
        uint64_t to = word(cursors, slot), end = least(word(firsts, slot + 1) * width, target.rows);
        if (!holds(source, from, length) || to > end || length > end - to)
            return false;
        prefetch(target, to + 2 * LINE_BYTES, length);
        copy_with_room(row(target, to), row(source, from), length, least(end - to, source.rows - from));
        set_word(cursors, slot, to + length);
    }
    return true;
}

static bool deal(const Array *arrays, uint64_t width) {
    Array ids = arrays[5];
    return arrays[1].rows == arrays[2].rows && arrays[4].rows == ids.rows + 1 &&
           FOR_WIDTH(ids.width, deal_as, arrays, width);
}
