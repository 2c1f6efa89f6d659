/* Making, filling and emptying the pages of an object store. */
#include "worker/python/remote/peer.h"

#include "base/machine.h"
#include "base/numbers.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MIN_SLICE_BYTES = 4 << 20, MAX_SLICES = 8 };
enum { POPULATE_WRITE = 23 }; /* MADV_POPULATE_WRITE, which older headers lack and older kernels refuse */

struct slice {
    char *to;
    const char *from;
    size_t size;
    pthread_t thread;
    bool populates, has_thread;
};

/* Mapping the pages at once is faster than a fault for each, but a waste if they are mapped. */
static void *copy_slice(void *context)
{
    const struct slice *slice = context;
    size_t into_page = (uintptr_t)slice->to % (size_t)getpagesize();
    if (slice->populates)
        madvise(slice->to - into_page, into_page + slice->size, POPULATE_WRITE);
    memcpy(slice->to, slice->from, slice->size);
    return NULL;
}

/* One core cannot use all of the memory's bandwidth. */
static void copy_in_slices(char *to, const char *from, size_t size, bool populates)
{
    size_t count =
        size < (size_t)2 * MIN_SLICE_BYTES ? 1 : size_min(size / MIN_SLICE_BYTES, (size_t)machine_cores());
    count = size_min(count, MAX_SLICES);
    struct slice slices[MAX_SLICES];
    for (size_t i = 0; i < count; i++) {
        size_t begin = size * i / count;
        slices[i] =
            (struct slice){to + begin, from + begin, size * (i + 1) / count - begin, .populates = populates};
        slices[i].has_thread =
            i + 1 < count && pthread_create(&slices[i].thread, NULL, copy_slice, &slices[i]) == 0;
        if (!slices[i].has_thread)
            copy_slice(&slices[i]);
    }
    for (size_t i = 0; i < count; i++)
        if (slices[i].has_thread)
            pthread_join(slices[i].thread, NULL);
}

/* conda-forge's Python is built for a glibc that has no memfd_create. */
PyObject *pages_memfd_create(PyObject *module, PyObject *arguments)
{
    (void)module;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "s", &name))
        return NULL;
    int fd = memfd_create(name, MFD_CLOEXEC);
    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

PyObject *pages_copy(PyObject *module, PyObject *arguments)
{
    (void)module;
    Py_buffer to, from;
    Py_ssize_t offset;
    int populates;
    if (!PyArg_ParseTuple(arguments, "w*ny*p", &to, &offset, &from, &populates))
        return NULL;

    bool fits = offset >= 0 && from.len <= to.len - offset;
    if (fits && from.len > 0)
        WITHOUT_GIL(copy_in_slices((char *)to.buf + offset, from.buf, (size_t)from.len, populates));
    PyBuffer_Release(&from);
    PyBuffer_Release(&to);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the copy does not fit");
}

PyObject *pages_punch_hole(PyObject *module, PyObject *arguments)
{
    (void)module;
    int fd, result;
    long long offset, size;
    if (!PyArg_ParseTuple(arguments, "iLL", &fd, &offset, &size))
        return NULL;
    WITHOUT_GIL(result = fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size));
    return PyBool_FromLong(result == 0);
}
