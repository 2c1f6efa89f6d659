#include "worker/python/binding.h"

PyMODINIT_FUNC PyInit__engine(void);

PyMODINIT_FUNC PyInit__engine(void)
{
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "troupe._engine", .m_size = -1};
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, binding_lifecycle_methods) < 0 ||
                   PyModule_AddFunctions(module, binding_operation_methods) < 0 ||
                   PyModule_AddFunctions(module, binding_callback_methods) < 0))
        Py_CLEAR(module);
    return module;
}
