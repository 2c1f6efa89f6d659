/* The engine's calls to the program's state, made as calls of a Python object's methods. An exception in one
 * stays set while the engine unwinds, and the function that Python had called then raises it. */
#include "worker/python/binding.h"

#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>

static struct {
    PyObject *object;
    struct tensor_entry *entries;
    size_t count;
    Fingerprint *fingerprint;

    /* The block that was last asked for. */
    struct text description;
    struct block_array *arrays;
} state;

/* Calls */

static void describe_exception(PyObject *kind, PyObject *value, struct error *err)
{
    PyObject *name = PyType_GetName((PyTypeObject *)kind);
    PyObject *text = name ? PyUnicode_FromFormat("%U: %S", name, value) : NULL;
    const char *message = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    error_format(err, "%s", message ? message : "an exception");
    Py_XDECREF(text);
    Py_XDECREF(name);
}

/* Ends a call that began with PyGILState_Ensure. Takes `result`. */
static enum status end_call(PyGILState_STATE lock, PyObject *result, struct error *err)
{
    PyObject *kind, *value, *traceback;
    PyErr_Fetch(&kind, &value, &traceback);
    Py_XDECREF(result);
    if (kind) {
        PyErr_NormalizeException(&kind, &value, &traceback);
        describe_exception(kind, value, err);
        PyErr_Restore(kind, value, traceback);
    }

    enum status status = !kind                                      ? STATUS_OK
                         : PyErr_ExceptionMatches(PyExc_ValueError) ? STATUS_INVALID
                                                                    : STATUS_FAILED;
    PyGILState_Release(lock);
    return status;
}

static void append_pieces(PyObject *pieces, struct text *out)
{
    Py_buffer piece;
    for (Py_ssize_t i = 0; i < PyList_Size(pieces); i++) {
        if (PyObject_GetBuffer(PyList_GetItem(pieces, i), &piece, PyBUF_SIMPLE) < 0)
            return;
        text_append(out, piece.buf, (size_t)piece.len);
        PyBuffer_Release(&piece);
    }
}

static enum status save(void *context, struct text *out, struct state_files *files, struct error *err)
{
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *result = PyObject_CallMethod(context, "save", NULL), *pieces, *descriptors;
    if (result && PyArg_ParseTuple(result, "O!O!", &PyList_Type, &pieces, &PyList_Type, &descriptors)) {
        for (Py_ssize_t i = 0; i < PyList_Size(descriptors); i++)
            *APPEND(files->descriptors, files->count) = (int)PyLong_AsLong(PyList_GetItem(descriptors, i));
        append_pieces(pieces, out);
    }
    return end_call(lock, result, err);
}

static enum status load(void *context, ProtobufCBinaryData saved, struct state_files *files,
                        enum origin origin, struct error *err)
{
    static const char *const names[] = {[ORIGIN_START] = "start",
                                        [ORIGIN_SURVIVOR] = "survivor",
                                        [ORIGIN_CHECKPOINT] = "checkpoint",
                                        [ORIGIN_EARLIER_JOB] = "earlier job"};
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *bytes = PyByteArray_FromStringAndSize((char *)saved.data, (Py_ssize_t)saved.len);
    PyObject *descriptors = PyTuple_New((Py_ssize_t)files->count);
    for (size_t i = 0; descriptors && i < files->count; i++)
        PyTuple_SetItem(descriptors, (Py_ssize_t)i, PyLong_FromLong(files->descriptors[i]));
    return end_call(lock, PyObject_CallMethod(context, "load", "NNs", bytes, descriptors, names[origin]),
                    err);
}

static void read_block(PyObject *result, struct block *out)
{
    const char *description;
    Py_ssize_t length;
    PyObject *list;
    if (!PyArg_ParseTuple(result, "y#O!", &description, &length, &PyList_Type, &list))
        return;

    size_t count = (size_t)PyList_Size(list);
    text_truncate(&state.description, 0);
    text_append(&state.description, description, (size_t)length);
    free(state.arrays);
    state.arrays = memory_new(count, sizeof *state.arrays);
    for (size_t i = 0; i < count; i++) {
        PyObject *address;
        Py_ssize_t bytes;
        int is_on_host;
        if (!PyArg_ParseTuple(PyList_GetItem(list, (Py_ssize_t)i), "Onp", &address, &bytes, &is_on_host))
            return;
        state.arrays[i] = (struct block_array){"", PyLong_AsVoidPtr(address), (size_t)bytes, is_on_host};
    }
    *out = (struct block){message_bytes(&state.description), state.arrays, count};
}

static enum status get_block(void *context, size_t tensor, struct block *out, struct error *err)
{
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *result = PyObject_CallMethod(context, "get_block", "n", (Py_ssize_t)tensor);
    if (result)
        read_block(result, out);
    return end_call(lock, result, err);
}

static enum status put_block(void *context, size_t tensor, const struct block *block, struct error *err)
{
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *arrays = PyTuple_New((Py_ssize_t)block->array_count);
    for (size_t i = 0; arrays && i < block->array_count; i++) {
        const struct block_array *array = &block->arrays[i];
        PyObject *item = Py_BuildValue("(NnN)", PyLong_FromVoidPtr((void *)array->data),
                                       (Py_ssize_t)array->bytes, PyBool_FromLong(array->is_on_host));
        if (!item || PyTuple_SetItem(arrays, (Py_ssize_t)i, item) < 0)
            Py_CLEAR(arrays);
    }

    PyObject *result =
        PyObject_CallMethod(context, "put_block", "ny#N", (Py_ssize_t)tensor, block->description.data,
                            (Py_ssize_t)block->description.len, arrays);
    return end_call(lock, result, err);
}

static void drop_block(void *context, size_t tensor)
{
    PyGILState_STATE lock = PyGILState_Ensure();
    if (!PyErr_Occurred())
        Py_XDECREF(PyObject_CallMethod(context, "drop_block", "n", (Py_ssize_t)tensor));
    PyGILState_Release(lock);
}

/* The allocator */

/* Returns the address that the method gave, if any. The engine frees memory while it unwinds from an
 * exception, so that is put aside meanwhile. A method raises only on a GPU that has faulted, which the device
 * finds out for itself. */
static void *call_allocator(void *context, const char *method, const char *format, uintptr_t argument)
{
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *kind, *value, *traceback;
    PyErr_Fetch(&kind, &value, &traceback);

    PyObject *result = PyObject_CallMethod(context, method, format, (unsigned long long)argument);
    void *memory = result && result != Py_None ? PyLong_AsVoidPtr(result) : NULL;
    Py_XDECREF(result);
    if (PyErr_Occurred())
        PyErr_WriteUnraisable(NULL);

    PyErr_Restore(kind, value, traceback);
    PyGILState_Release(lock);
    return memory;
}

static void *allocate(void *context, size_t bytes)
{
    return call_allocator(context, "allocate", "K", bytes);
}

static void release(void *context, void *memory)
{
    call_allocator(context, "release", "K", (uintptr_t)memory);
}

static void trim(void *context)
{
    call_allocator(context, "trim", NULL, 0);
}

/* The description */

static bool read_tensors(PyObject *list)
{
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        const char *name;
        Py_ssize_t count, bytes;
        int is_frozen;
        PyObject *address;
        if (!PyArg_ParseTuple(PyList_GetItem(list, i), "snOnp", &name, &count, &address, &bytes, &is_frozen))
            return false;
        *APPEND(state.entries, state.count) =
            (struct tensor_entry){string_copy(name), (size_t)count, PyLong_AsVoidPtr(address), (size_t)bytes,
                                  .is_frozen = is_frozen};
    }
    return !PyErr_Occurred();
}

static bool read_items(PyObject *dict, FingerprintItem ***items, size_t *count)
{
    PyObject *key, *value;
    *items = memory_new((size_t)PyDict_Size(dict), sizeof(FingerprintItem *));
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) {
        const char *name = PyUnicode_AsUTF8AndSize(key, NULL);
        const char *text = name ? PyUnicode_AsUTF8AndSize(value, NULL) : NULL;
        if (!text)
            return false;

        FingerprintItem *item = (*items)[(*count)++] = message_create(&fingerprint_item__descriptor);
        item->name = string_copy(name);
        item->value = string_copy(text);
    }
    return true;
}

bool binding_state_open(PyObject *arguments, struct program_state *out)
{
    PyObject *object, *tensors, *stored, *transient, *stream;
    int zero_stage, gpu;
    if (!PyArg_ParseTuple(arguments, "OO!O!O!iiO", &object, &PyList_Type, &tensors, &PyDict_Type, &stored,
                          &PyDict_Type, &transient, &zero_stage, &gpu, &stream))
        return false;

    Fingerprint *fingerprint = state.fingerprint = message_create(&fingerprint__descriptor);
    state.object = Py_NewRef(object);
    if (!read_tensors(tensors) || !read_items(stored, &fingerprint->stored, &fingerprint->n_stored) ||
        !read_items(transient, &fingerprint->transient, &fingerprint->n_transient))
        return false;

    *out = (struct program_state){.tensors = {state.entries, state.count},
                                  .fingerprint = fingerprint,
                                  .zero_stage = zero_stage,
                                  .gpu = gpu,
                                  .allocator = {object, allocate, release, trim},
                                  .stream = PyLong_AsVoidPtr(stream),
                                  .context = object,
                                  .save = save,
                                  .load = load,
                                  .blocks = {get_block, put_block, drop_block}};
    return !PyErr_Occurred();
}

PyObject *binding_state_locate(PyObject *module, PyObject *addresses)
{
    (void)module;
    for (size_t i = 0; i < state.count; i++) {
        PyObject *address = PyList_GetItem(addresses, (Py_ssize_t)i);
        void *data = address ? PyLong_AsVoidPtr(address) : NULL;
        if (PyErr_Occurred())
            return NULL;
        state.entries[i].data = data;
    }
    Py_RETURN_NONE;
}

void binding_state_close(void)
{
    for (size_t i = 0; i < state.count; i++)
        free((char *)state.entries[i].name);
    free(state.entries);
    free(state.arrays);
    text_free(&state.description);
    message_free(state.fingerprint);
    PyObject *object = state.object;
    memset(&state, 0, sizeof state);
    Py_XDECREF(object);
}
