#include "worker/python/remote/peer.h"

#include "base/machine.h"

PyMODINIT_FUNC PyInit_native(void);

#define ENTRY(name) \
    { \
#name, peer_##name, METH_VARARGS, NULL \
    }

static PyMethodDef peer_methods[] = {ENTRY(open_driver),   ENTRY(open_actor), ENTRY(close),  ENTRY(connect),
                                     ENTRY(connect_actor), ENTRY(disconnect), ENTRY(send),   ENTRY(follow),
                                     ENTRY(wait),          ENTRY(set_epoch),  ENTRY(take),   ENTRY(submit),
                                     ENTRY(count_room),    ENTRY(hold_cpus),  ENTRY(cancel), ENTRY(start),
                                     ENTRY(find),          ENTRY(status),     ENTRY(nodes),  {0}};

static PyType_Spec peer_spec = {
    "troupe._remote.native.Peer", sizeof(struct peer), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_methods, peer_methods}, {Py_tp_dealloc, SLOT(peer_destroy)}, {0}}};

static PyObject *ram(PyObject *module, PyObject *none)
{
    (void)module, (void)none;
    return PyLong_FromSize_t(machine_ram());
}

static bool add_type(PyObject *module, PyType_Spec *spec)
{
    PyObject *type = PyType_FromSpec(spec);
    bool is_added = type && PyModule_AddType(module, (PyTypeObject *)type) == 0;
    Py_XDECREF(type);
    return is_added;
}

PyMODINIT_FUNC PyInit_native(void)
{
    static PyMethodDef functions[] = {{"ram", ram, METH_NOARGS, NULL},
                                      {"memfd_create", pages_memfd_create, METH_VARARGS, NULL},
                                      {"copy", pages_copy, METH_VARARGS, NULL},
                                      {"punch_hole", pages_punch_hole, METH_VARARGS, NULL},
                                      {0}};
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "troupe._remote.native",
                                            .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && !(add_type(module, &peer_spec) && add_type(module, &mapping_spec)))
        Py_CLEAR(module);
    return module;
}
