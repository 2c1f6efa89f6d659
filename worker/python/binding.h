/* troupe's extension module, on Python's stable ABI. It is worker/program's interface in Python's types,
 * which python/troupe/_engine.pyi describes. A process has one program at a time. */
#pragma once

#include "worker/python/limited_api.h"

#include "plugins/loader/call_result.h"
#include "worker/program/program.h"

#include <troupe/trainer.h>

/* Declares a function of the module, all of which take a tuple. */
#define FUNCTION(name) static PyObject *name(__attribute__((unused)) PyObject *module, PyObject *arguments)

#define METHOD(name) \
    { \
#name, name, METH_VARARGS, NULL \
    }

/* binding_lifecycle.c */

extern PyMethodDef binding_lifecycle_methods[];

/* NULL, with an exception, unless a program has joined its group and has not ended since. */
struct program *binding_program(void);

/* NULL, with an exception, unless a program has attached and has not ended since. */
const JobSpec *binding_job(void);

/* Raises what a failure becomes, and returns NULL. */
PyObject *binding_raise(enum status status, const struct error *err);

/* True for STATUS_OK, and False for STATUS_RETRY. Anything else ends the program and raises, unless a call to
 * the state has raised already. */
PyObject *binding_result(enum status status, const struct error *err);

/* binding_operations.c */

extern PyMethodDef binding_operation_methods[];

/* NULL, with an exception, if there is no program or the arguments are not of that format. */
struct program *binding_begin_call(PyObject *arguments, const char *format, ...);

/* binding_transfers.c */

extern PyMethodDef binding_transfer_methods[];

/* binding_callbacks.c */

extern PyMethodDef binding_callback_methods[];

/* binding_trainer.c: what a plugin's hook is given. */

struct hosted_trainer {
    troupe_trainer handle;
    PyObject *host; /* borrowed; it answers the calls */
    struct call_result result;
};

struct hosted_trainer binding_trainer(PyObject *host);

/* binding_state.c: the program's state, which is a Python object. */

/* From the arguments of `join`. Returns false with an exception. Either way, binding_state_close frees it. */
bool binding_state_open(PyObject *arguments, struct program_state *out);
void binding_state_close(void);

/* `addresses` has one for each tensor. */
PyObject *binding_state_locate(PyObject *module, PyObject *addresses);
