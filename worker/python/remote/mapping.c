/* Mapping: part of a file as a read-only buffer, which keeps another object alive for as long as any view of
 * it lasts. Python's mmap can do neither that, nor do without a descriptor of its own.
 *
 * Its pages are copied if they are written. PyTorch takes a read-only array for a tensor, and writes to it.
 */
#include "worker/python/remote/peer.h"

#include <sys/mman.h>

struct mapping {
    PyObject object;
    void *start;
    Py_ssize_t size;
    PyObject *kept;
};

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    (void)keywords;
    int fd;
    long long offset;
    Py_ssize_t size;
    PyObject *kept;
    if (!PyArg_ParseTuple(arguments, "iLnO", &fd, &offset, &size, &kept))
        return NULL;

    void *start = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd, offset);
    if (start == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);

    struct mapping *mapping = (struct mapping *)PyType_GenericAlloc(type, 0);
    if (!mapping) {
        munmap(start, (size_t)size);
        return NULL;
    }
    mapping->start = start;
    mapping->size = size;
    mapping->kept = Py_NewRef(kept);
    return &mapping->object;
}

static int get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    const struct mapping *mapping = (struct mapping *)self;
    return PyBuffer_FillInfo(view, self, mapping->start, mapping->size, true, flags);
}

static void destroy(PyObject *self)
{
    struct mapping *mapping = (struct mapping *)self;
    PyTypeObject *type = Py_TYPE(self);
    munmap(mapping->start, (size_t)mapping->size);
    Py_DECREF(mapping->kept);
    PyObject_Free(self);
    Py_DECREF(type);
}

PyType_Spec mapping_spec = {
    "troupe._remote.native.Mapping", sizeof(struct mapping), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){
        {Py_tp_new, SLOT(create)}, {Py_bf_getbuffer, SLOT(get_buffer)}, {Py_tp_dealloc, SLOT(destroy)}, {0}}};
