/* Attaching, joining and ending, and the exceptions that statuses become. */
#include "worker/python/binding.h"

#include "base/memory.h"
#include "base/path.h"
#include "base/signals.h"
#include "base/stack_trace.h"
#include "rpc/client/attach.h"
#include "rpc/job/job.h"
#include "rpc/job/keys.h"

#include <limits.h>
#include <malloc.h>
#include <signal.h>
#include <sysexits.h>

static struct program *program;
static bool has_joined;

/* Why there is no program. */
static enum status ending = STATUS_FAILED;
static struct error ending_error = {"this Loop has ended"};
static bool has_job_gone_on; /* without this worker, which was scaled away or rolled back */

PyObject *binding_raise(enum status status, const struct error *err)
{
    if (status == STATUS_INTERRUPTED || status == STATUS_REJOIN) {
        PyObject *code = PyLong_FromLong(status == STATUS_REJOIN ? EX_TEMPFAIL : 128 + SIGTERM);
        PyErr_SetObject(PyExc_SystemExit, code);
        Py_XDECREF(code);
        return NULL;
    }
    return python_raise(status, err);
}

static void end_program(enum status status, const struct error *err)
{
    struct program *closing = program;
    has_job_gone_on = status == STATUS_REJOIN || (has_joined && elastic_is_leaver(program_engine(program)));
    program = NULL;
    has_joined = false;
    ending = status;
    ending_error = *err;
    if (closing)
        WITHOUT_GIL(program_close(closing, status, err));
    binding_state_close();
}

struct program *binding_program(void)
{
    if (!has_joined)
        binding_raise(ending, &ending_error);
    return has_joined ? program : NULL;
}

const JobSpec *binding_job(void)
{
    if (!program)
        binding_raise(ending, &ending_error);
    return program ? program_job(program) : NULL;
}

PyObject *binding_result(enum status status, const struct error *err)
{
    if (status == STATUS_OK || status == STATUS_RETRY)
        return PyErr_Occurred() ? NULL : PyBool_FromLong(status == STATUS_OK);

    PyObject *kind, *value, *traceback;
    PyErr_Fetch(&kind, &value, &traceback);
    end_program(status, err);
    PyErr_Restore(kind, value, traceback);
    return kind ? NULL : binding_raise(status, err);
}

/* PyTorch frees and allocates its activations in every step. Memory that went back to the kernel would come
 * back a page fault at a time. */
static void keep_freed_memory(void)
{
    mallopt(M_MMAP_THRESHOLD, 32 << 20); /* the most that glibc takes */
    mallopt(M_TRIM_THRESHOLD, INT_MAX);
}

static PyObject *describe_job(void)
{
    struct text yaml = {0};
    job_write(program_job(program), &yaml);
    PyObject *result = Py_BuildValue("(si)", text_string(&yaml), program_gpu(program));
    text_free(&yaml);
    return result;
}

static bool read_strings(PyObject *list, struct strings *out)
{
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        const char *string = PyUnicode_AsUTF8AndSize(PyList_GetItem(list, i), NULL);
        if (!string)
            return false;
        strings_add(out, string_copy(string));
    }
    return true;
}

static PyObject *attach(PyObject *module, PyObject *arguments)
{
    (void)module;
    const char *ticket, *keys;
    PyObject *list;
    struct strings accepted = {0};
    if (!PyArg_ParseTuple(arguments, "ssO!", &ticket, &keys, &PyList_Type, &list) ||
        !read_strings(list, &accepted)) {
        strings_free(&accepted);
        return NULL;
    }

    struct error err;
    enum status status;
    WITHOUT_GIL(status = program_attach(ticket, keys, &accepted, &program, &err));
    strings_free(&accepted);
    if (status != STATUS_OK)
        return binding_raise(status, &err);
    keep_freed_memory();
    return describe_job();
}

static PyObject *join(PyObject *module, PyObject *arguments)
{
    (void)module;
    struct program_state state;
    if (!program)
        return binding_raise(ending, &ending_error);
    if (!binding_state_open(arguments, &state))
        return NULL;

    struct error err;
    enum status status;
    WITHOUT_GIL(status = program_join(program, &state, &err));
    has_joined = status == STATUS_OK;
    return binding_result(status, &err);
}

static PyObject *finish(PyObject *module, PyObject *has_run_end)
{
    (void)module;
    if (!binding_program())
        return NULL;

    struct error err;
    enum status status;
    bool is_true = has_run_end == Py_True;
    WITHOUT_GIL(status = program_finish(program, is_true, &err));
    if (status == STATUS_OK)
        end_program(STATUS_FAILED, &(struct error){"this Loop has ended"});
    return binding_result(status, &err);
}

static PyObject *fail(PyObject *module, PyObject *arguments)
{
    (void)module;
    const char *message;
    int is_refusal;
    if (!PyArg_ParseTuple(arguments, "sp", &message, &is_refusal))
        return NULL;

    struct error err;
    if (program)
        end_program(error_set(&err, is_refusal ? STATUS_INVALID : STATUS_FAILED, "%s", message), &err);
    Py_RETURN_NONE;
}

static PyObject *fail_unattached(PyObject *module, PyObject *arguments)
{
    (void)module;
    const char *ticket, *message;
    if (!PyArg_ParseTuple(arguments, "ss", &ticket, &message))
        return NULL;
    WITHOUT_GIL(client_report_failure(ticket, message));
    Py_RETURN_NONE;
}

static PyObject *stack_signal(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return PyLong_FromLong(STACK_TRACE_SIGNAL);
}

static PyObject *obey_only_parent(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    signals_obey_only_parent();
    Py_RETURN_NONE;
}

static PyObject *is_attached(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return PyBool_FromLong(program != NULL);
}

static PyObject *failure(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return program || has_job_gone_on ? Py_NewRef(Py_None) : PyUnicode_FromFormat("%s", ending_error.message);
}

static PyObject *set_command(PyObject *module, PyObject *path)
{
    (void)module;
    static struct text kept;
    const char *bytes = PyBytes_AsString(path);
    if (!bytes)
        return NULL;

    text_truncate(&kept, 0);
    text_printf(&kept, "%s", bytes);
    path_set_program(kept.data);
    Py_RETURN_NONE;
}

static PyObject *list_keys(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    PyObject *names = PyTuple_New((Py_ssize_t)job_key_count);
    for (size_t i = 0; names && i < job_key_count; i++) {
        PyObject *name = PyUnicode_FromString(job_keys[i].name);
        if (!name || PyTuple_SetItem(names, (Py_ssize_t)i, name) < 0)
            Py_CLEAR(names);
    }
    return names;
}

PyMethodDef binding_lifecycle_methods[] = {
    {"set_command", set_command, METH_O, NULL},
    {"keys", list_keys, METH_NOARGS, NULL},
    {"attach", attach, METH_VARARGS, NULL},
    {"is_attached", is_attached, METH_NOARGS, NULL},
    {"join", join, METH_VARARGS, NULL},
    {"locate", binding_state_locate, METH_O, NULL},
    {"finish", finish, METH_O, NULL},
    {"fail", fail, METH_VARARGS, NULL},
    {"failure", failure, METH_NOARGS, NULL},
    {"fail_unattached", fail_unattached, METH_VARARGS, NULL},
    {"obey_only_parent", obey_only_parent, METH_NOARGS, NULL},
    {"stack_signal", stack_signal, METH_NOARGS, NULL},
    {0},
};
