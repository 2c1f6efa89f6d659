#include "worker/python/binding.h"

#include "base/random.h"

#include <string.h>

PyMODINIT_FUNC PyInit__engine(void);

static PyObject *shuffled(PyObject *module, PyObject *arguments)
{
    (void)module;
    unsigned long long seed, lane, epoch, count;
    if (!PyArg_ParseTuple(arguments, "KKKK", &seed, &lane, &epoch, &count))
        return NULL;
    if (count > PY_SSIZE_T_MAX / sizeof(uint64_t))
        return PyErr_NoMemory();

    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(count * sizeof(uint64_t)));
    uint64_t key = random_shuffle_key(seed, lane, epoch);
    for (size_t i = 0; bytes && i < count; i++) {
        uint64_t sample = random_permute(key, i, count);
        memcpy(PyBytes_AsString(bytes) + i * sizeof sample, &sample, sizeof sample);
    }
    return bytes;
}

PyMODINIT_FUNC PyInit__engine(void)
{
    static PyMethodDef methods[] = {{"shuffled", shuffled, METH_VARARGS, NULL}, {0}};
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "troupe._engine", .m_size = -1,
                                            .m_methods = methods};
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "MAX_INLINE_STATE_BYTES", STATE_MAX_INLINE_BYTES) < 0 ||
                   PyModule_AddFunctions(module, binding_lifecycle_methods) < 0 ||
                   PyModule_AddFunctions(module, binding_operation_methods) < 0 ||
                   PyModule_AddFunctions(module, binding_transfer_methods) < 0 ||
                   PyModule_AddFunctions(module, binding_callback_methods) < 0))
        Py_CLEAR(module);
    return module;
}
