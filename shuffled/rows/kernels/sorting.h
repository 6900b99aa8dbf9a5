/* Random orders, lines and sorted strings. portable.py says what each kernel does.
 *
 * A sort works on entries: words that have the start of a row's key above the row's number. No two
 * are equal, and rows with equal keys keep their order.
 */

enum { FEW_ENTRIES = 24, MOST_DIGIT_BITS = 11, MOST_PREFIXES = 4096 };

INLINE unsigned bit_length(uint64_t value) {
    return value ? 64 - (unsigned)__builtin_clzll(value) : 0;
}

INLINE bool has_entries(Array array, size_t count) {
    return array.rows == count && (count < 2 || array.stride == 8) && (uintptr_t)array.data % 8 == 0;
}

/* A radix sort from the top, whose digit covers the range that the entries have. */
static void sort_entries(uint64_t *entries, uint64_t *scratch, size_t count) {
    if (count > FEW_ENTRIES) {
        size_t ends[(1 << MOST_DIGIT_BITS) + 1];
        uint64_t low = UINT64_MAX, high = 0;
        size_t rising = 0;
        for (size_t i = 0; i < count; i++) {
            rising += entries[i] >= high;
            low = least(low, entries[i]), high = high > entries[i] ? high : entries[i];
        }
        if (rising == count)
            return;
        unsigned bits = least(bit_length(count), MOST_DIGIT_BITS), range = bit_length(high - low);
        unsigned shift = range > bits ? range - bits : 0;
        size_t digits = ((high - low) >> shift) + 1;
        memset(ends, 0, (digits + 1) * sizeof *ends);
        for (size_t i = 0; i < count; i++)
            ends[((entries[i] - low) >> shift) + 1]++;
        for (size_t digit = 0; digit < digits; digit++)
            ends[digit + 1] += ends[digit];
        for (size_t i = 0; i < count; i++)
            scratch[ends[(entries[i] - low) >> shift]++] = entries[i];
        memcpy(entries, scratch, count * sizeof *entries);
        for (size_t digit = 0, start = 0; shift && digit < digits; start = ends[digit++])
            if (ends[digit] - start > FEW_ENTRIES)
                sort_entries(entries + start, scratch, ends[digit] - start);
    }
    for (size_t i = 1; i < count; i++) { /* each is now near its place */
        uint64_t entry = entries[i];
        size_t at = i;
        for (; at && entries[at - 1] > entry; at--)
            entries[at] = entries[at - 1];
        entries[at] = entry;
    }
}

INLINE uint64_t drawn(Array seeds, uint64_t number) {
    uint64_t value = number * GAMMA + word(seeds, 0);
    for (size_t i = 1; i < seeds.rows; i++)
        value = mix(value) ^ word(seeds, i);
    return value;
}

static bool draw(const Array *arrays, uint64_t first) {
    Array words = arrays[0], seeds = arrays[1];
    for (size_t i = 0; seeds.rows && i < words.rows; i++)
        set_word(words, i, drawn(seeds, first + i));
    return seeds.rows > 0;
}

static bool permute(const Array *arrays, uint64_t Py_UNUSED(number)) {
    Array order = arrays[0], scratch = arrays[1], seeds = arrays[2];
    size_t count = order.rows;
    if (!has_entries(order, count) || !has_entries(scratch, count) || !seeds.rows)
        return false;
    uint64_t *entries = (uint64_t *)order.data, mask = (UINT64_C(1) << bit_length(count)) - 1;
    for (size_t i = 0; i < count; i++)
        entries[i] = (drawn(seeds, i) & ~mask) | i;
    sort_entries(entries, (uint64_t *)scratch.data, count);
    for (size_t i = 1; i < count; i++) /* the bits that gave way to the numbers decide few pairs */
        for (uint64_t *at = entries + i, entry = *at; at > entries && (at[-1] ^ entry) <= mask; at--) {
            if (drawn(seeds, at[-1] & mask) < drawn(seeds, entry & mask))
                break;
            *at = at[-1], at[-1] = entry;
        }
    for (size_t i = 0; i < count; i++)
        entries[i] &= mask;
    return true;
}

typedef struct {
    const char *bytes;
    size_t length;
} String;

/* What is left of a string after `skip` bytes. Its offsets have been checked. */
INLINE String string(Array data, Array offsets, size_t number, size_t skip) {
    uint64_t end = word(offsets, number + 1), start = least(word(offsets, number) + skip, end);
    return (String){data.data + start, end - start};
}

static bool has_strings(Array data, Array offsets) {
    for (size_t i = 1; i < offsets.rows; i++)
        if (word(offsets, i - 1) > word(offsets, i))
            return false;
    return offsets.rows && word(offsets, offsets.rows - 1) <= data.rows;
}

/* The first eight bytes, and zeros for those that it lacks, as a number that compares alike. */
INLINE uint64_t prefix(String text, Array data) {
    size_t readable = (size_t)(data.data + data.rows - text.bytes);
    return __builtin_bswap64(little_endian(text.bytes, text.length, readable));
}

/* How many of their first bytes two strings share, up to `most`. */
INLINE size_t shared_bytes(String a, String b, size_t most, Array data) {
    most = least(most, b.length);
    for (size_t at = 0; at < most; at += 8) {
        uint64_t apart = prefix((String){a.bytes + at, most - at}, data) ^
                         prefix((String){b.bytes + at, most - at}, data);
        if (apart)
            return at + (size_t)__builtin_clzll(apart) / 8;
    }
    return most;
}

/* Sorts row numbers whose strings agree in their first `depth` bytes. */
static void sort_from(Array data, Array offsets, uint64_t *numbers, uint64_t *scratch, size_t count,
                      size_t depth) {
    unsigned key_bytes = (64 - bit_length(offsets.rows)) / 8;
    uint64_t mask = UINT64_MAX >> 8 * key_bytes;
    while (count > 1) {
        String first = string(data, offsets, numbers[0], depth);
        size_t shared = first.length;
        for (size_t i = 1; i < count && shared; i++)
            shared = shared_bytes(first, string(data, offsets, numbers[i], depth), shared, data);
        if (shared == first.length) /* as no string begins with another, all are equal */
            return;
        /* Numbers often all end alike. Then no tie needs another look, which would miss the cache. */
        String end = string(data, offsets, numbers[0], depth + shared + key_bytes);
        bool end_alike = end.length <= 8;
        for (size_t i = 0; i < count; i++) {
            String other = string(data, offsets, numbers[i], depth + shared + key_bytes);
            end_alike &= other.length == end.length && prefix(other, data) == prefix(end, data);
            numbers[i] |= prefix(string(data, offsets, numbers[i], depth + shared), data) & ~mask;
        }
        sort_entries(numbers, scratch, count);
        depth += shared + key_bytes;
        /* A tie of most rows goes on in this loop, so that the calls nest only so deep. */
        uint64_t *most = numbers;
        size_t most_count = 0;
        for (size_t start = 0, stop = 0; start < count; start = stop) {
            uint64_t key = numbers[start] & ~mask;
            while (stop < count && (end_alike || (numbers[stop] & ~mask) == key))
                numbers[stop++] &= mask;
            if (end_alike)
                return;
            if (stop - start > count / 2)
                most = numbers + start, most_count = stop - start;
            else if (stop - start > 1)
                sort_from(data, offsets, numbers + start, scratch, stop - start, depth);
        }
        numbers = most, count = most_count;
    }
}

static bool sort_strings(const Array *arrays, uint64_t Py_UNUSED(number)) {
    Array order = arrays[0], scratch = arrays[1], data = arrays[2], offsets = arrays[3];
    size_t count = offsets.rows - 1;
    if (!has_strings(data, offsets) || !has_entries(order, count) || !has_entries(scratch, count))
        return false;
    for (size_t i = 0; i < count; i++)
        set_word(order, i, i);
    sort_from(data, offsets, (uint64_t *)order.data, (uint64_t *)scratch.data, count, 0);
    return true;
}

static bool is_not_above(String bound, String text, uint64_t number) {
    int sign = memcmp(bound.bytes, text.bytes, least(bound.length, text.length));
    if (sign || bound.length <= text.length)
        return sign <= 0;
    uint64_t behind = __builtin_bswap64(number), rest = bound.length - text.length;
    sign = memcmp(bound.bytes + text.length, &behind, least(rest, sizeof behind));
    return sign ? sign < 0 : rest <= sizeof behind;
}

static bool bisect_strings(const Array *arrays, uint64_t first) {
    Array ids = arrays[0], data = arrays[1], offsets = arrays[2];
    Array bounds = arrays[3], bound_offsets = arrays[4];
    if (offsets.rows != ids.rows + 1 || !has_strings(data, offsets) ||
        !has_strings(bounds, bound_offsets))
        return false;
    /* Most strings find their place by their prefix alone, in a search without branches. */
    uint64_t prefixes[MOST_PREFIXES + 1];
    size_t count = bound_offsets.rows - 1;
    bool has_prefixes = count <= MOST_PREFIXES;
    for (size_t i = 0; has_prefixes && i < count; i++)
        prefixes[i] = prefix(string(bounds, bound_offsets, i, 0), bounds);
    prefixes[least(count, MOST_PREFIXES)] = UINT64_MAX;
    for (size_t i = 0; i < ids.rows; i++) {
        String text = string(data, offsets, i, 0);
        size_t low = 0, high = count;
        if (has_prefixes) {
            uint64_t start = prefix(text, data) | (text.length < 8 ? (first + i) >> 8 * text.length : 0);
            for (size_t left = count + 1, half; (half = left / 2); left -= half)
                low += half & -(size_t)(prefixes[low + half - 1] < start);
            high = prefixes[low] == start ? count : low;
        }
        while (low < high) {
            size_t middle = (low + high) / 2;
            if (is_not_above(string(bounds, bound_offsets, middle, 0), text, first + i))
                low = middle + 1;
            else
                high = middle;
        }
        set_id(ids, i, ids.width, (uint32_t)low);
    }
    return true;
}

INLINE bool is_blank(const char *at, const char *end) {
    while (at < end && (*at == ' ' || (*at >= '\t' && *at <= '\r')))
        at++;
    return at == end;
}

static bool tidy_lines(const Array *arrays, uint64_t Py_UNUSED(number)) {
    Array data = arrays[0], found = arrays[1];
    char *to = data.data, *end = data.data + data.rows;
    size_t count = 0;
    if (found.rows <= data.rows / 2)
        return false;
    for (char *at = to, *feed; at < end && (feed = memchr(at, '\n', end - at)); at = feed + 1) {
        char *stop = feed - (feed > at && feed[-1] == '\r');
        if (stop - at >= 3 && !memcmp(at, "\xEF\xBB\xBF", 3))
            at += 3;
        if (is_blank(at, stop))
            continue;
        if (to != at)
            memmove(to, at, stop - at);
        to += stop - at;
        *to++ = '\n';
        set_word(found, ++count, stop - at + 1);
    }
    set_word(found, 0, count);
    return true;
}
