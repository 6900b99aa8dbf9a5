/* The kernels of portable.py, which says what each does.
 *
 * Positions can come from a peer's index, so each is checked as it is used. The loops call nothing
 * of Python's, and let other threads run if they are long.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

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
        if (width > 8 && i + ROWS_AHEAD < at.rows)
            prefetch(source, word(at, i + ROWS_AHEAD), width);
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

/* An argument is r(ows), b(ytes), w(ords), i(ds), l(engths) or a n(umber). Capitals are written. */
static bool is_of_kind(const Py_buffer *view, char kind) {
    if (kind == 'r')
        return view->ndim == 2 && view->itemsize == 1 &&
               (view->strides[1] == 1 || view->shape[1] <= 1 || view->shape[0] == 0);
    if (view->ndim != 1)
        return false;
    if (kind == 'b')
        return view->itemsize == 1 && PyBuffer_IsContiguous(view, 'C');
    if (kind == 'w')
        return view->itemsize == 8;
    if (kind == 'l')
        return view->itemsize == 4 || view->itemsize == 8;
    return view->itemsize == 1 || view->itemsize == 2 || view->itemsize == 4;
}

static PyObject *call(Loop *loop, const char *kinds, PyObject *const *arguments, Py_ssize_t count) {
    Py_buffer views[5];
    Array arrays[5];
    size_t held = 0;
    uint64_t number = 0;
    if ((size_t)count != strlen(kinds))
        return PyErr_Format(PyExc_TypeError, "the kernel takes %zu arguments", strlen(kinds));
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        char kind = kinds[i] | ('a' - 'A');
        Py_buffer *view = &views[held];
        int flags = PyBUF_STRIDES | (kind == kinds[i] ? 0 : PyBUF_WRITABLE);
        if (kind == 'n') {
            number = PyLong_AsUnsignedLongLong(arguments[i]);
        } else if (PyObject_GetBuffer(arguments[i], view, flags) == 0) {
            if (is_of_kind(view, kind)) {
                size_t width = kind == 'r' ? view->shape[1] : view->itemsize;
                arrays[held] = (Array){view->buf, view->shape[0], width, view->strides[0]};
            } else {
                PyErr_Format(PyExc_TypeError, "argument %zd is an array of another form", i + 1);
            }
            held++;
        }
    }
    if (!PyErr_Occurred()) {
        PyThreadState *thread = views[0].len >= LONG_LOOP_BYTES ? PyEval_SaveThread() : NULL;
        bool is_sound = loop(arrays, number);
        if (thread)
            PyEval_RestoreThread(thread);
        if (!is_sound)
            PyErr_SetString(PyExc_IndexError, "a position lies outside its array");
    }
    while (held)
        PyBuffer_Release(&views[--held]);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

#define KERNELS(each)            \
    each(hash_words, "Iwn")      \
    each(hash_strings, "Wbw")    \
    each(add_up, "Wl")           \
    each(rank, "WWi")            \
    each(take, "Rrw")            \
    each(scatter, "Rrw")         \
    each(copy_ranges, "Bwbww")

#define WRAPPER(loop, kinds)                                                          \
    static PyObject *call_##loop(PyObject *Py_UNUSED(module), PyObject *const *arguments, \
                                 Py_ssize_t count) {                                  \
        return call(loop, kinds, arguments, count);                                   \
    }
#define METHOD(loop, kinds) {#loop, (PyCFunction)(void (*)(void))call_##loop, METH_FASTCALL, NULL},

KERNELS(WRAPPER)

static PyMethodDef methods[] = {KERNELS(METHOD){NULL, NULL, 0, NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "compiled", .m_methods = methods};

PyMODINIT_FUNC PyInit_compiled(void) {
    return PyModuleDef_Init(&module);
}
