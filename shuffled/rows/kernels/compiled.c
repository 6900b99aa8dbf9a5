/* The kernels of portable.py, which says what each does.
 *
 * Positions can come from a peer's index, so each is checked as it is used. The loops call nothing
 * of Python's, and let other threads run if they are long.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "arrays.h"
#include "checksums.h"
#include "patches.h"
#include "rows.h"
#include "segments.h"
#include "sorting.h"

/* An argument is r(ows), b(ytes), w(ords), t(otals), i(ds), l(engths) or a n(umber). Capitals are
 * written. */
static bool is_of_kind(const Py_buffer *view, char kind) {
    if (kind == 'r')
        return view->ndim == 2 && view->itemsize == 1 &&
               (view->strides[1] == 1 || view->shape[1] <= 1 || view->shape[0] == 0);
    if (view->ndim != 1)
        return false;
    if (kind == 'b')
        return view->itemsize == 1 && PyBuffer_IsContiguous(view, 'C');
    if (kind == 't')
        return view->itemsize == 8 && view->shape[0] == 2;
    if (kind == 'w')
        return view->itemsize == 8;
    if (kind == 'l')
        return view->itemsize == 4 || view->itemsize == 8;
    return view->itemsize == 1 || view->itemsize == 2 || view->itemsize == 4;
}

static PyObject *call(Loop *loop, const char *kinds, PyObject *const *arguments, Py_ssize_t count) {
    Py_buffer views[9];
    Array arrays[9];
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
        bool reads_files = loop == read_stored && arrays[4].rows;
        bool is_long = reads_files || views[kinds[0] == 'T'].len >= LONG_LOOP_BYTES;
        PyThreadState *thread = is_long ? PyEval_SaveThread() : NULL;
        errno = 0;
        bool is_sound = loop(arrays, number);
        if (thread)
            PyEval_RestoreThread(thread);
        if (!is_sound && errno)
            PyErr_SetFromErrno(PyExc_OSError);
        else if (!is_sound)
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
    each(copy_ranges, "Bwbww")   \
    each(deal, "BWWbwin")        \
    each(draw, "Wwn")            \
    each(permute, "WWw")         \
    each(sort_strings, "WWbw")   \
    each(bisect_strings, "Ibwbwn") \
    each(tidy_lines, "BW")       \
    each(make_patch, "TBbb")     \
    each(apply_patch, "Bb")      \
    each(sum_pages, "TbWBn")     \
    each(sum_ranges, "Tbwww")    \
    each(read_stored, "TBwbbrwww")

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
    prepare_checksums();
    return PyModuleDef_Init(&module);
}
