/* What troupe's extension modules share. It comes before any other header, as Python.h must. */
#pragma once

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "base/error.h"

/* Other Python threads run meanwhile. */
#define WITHOUT_GIL(...) \
    do { \
        PyThreadState *thread = PyEval_SaveThread(); \
        __VA_ARGS__; \
        PyEval_RestoreThread(thread); \
    } while (0)

/* Raises troupe.Refused or troupe.Error, and returns NULL. */
static inline PyObject *python_raise(enum status status, const struct error *err)
{
    PyObject *errors = PyImport_ImportModule("troupe.errors");
    PyObject *kind =
        errors ? PyObject_GetAttrString(errors, status == STATUS_INVALID ? "Refused" : "Error") : NULL;
    if (kind)
        PyErr_Format(kind, "%s", err->message);
    Py_XDECREF(kind);
    Py_XDECREF(errors);
    return NULL;
}
