/* The job's callback plugins: loading them, and firing one hook. Python decides when each fires. The
 * signals of a crash are the program's own, except while a plugin runs. */
#include "worker/python/binding.h"

#include "base/backtrace.h"
#include "base/memory.h"
#include "plugins/loader/callback.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "worker/plugin/job_plugin.h"

#include <stdlib.h>
#include <string.h>

/* They outlive the program, to hear how it ended, and so have their own copy of their options. */
static struct {
    JobSpec *job;
    struct plugin *plugins;
    size_t count;
} loaded;

static PyObject *close_plugins(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    backtrace_begin_watching();
    for (size_t i = 0; i < loaded.count; i++)
        plugin_destroy(&loaded.plugins[i]);
    backtrace_end_watching();
    free(loaded.plugins);
    message_free(loaded.job);
    memset(&loaded, 0, sizeof loaded);
    Py_RETURN_NONE;
}

/* Takes `item`. After a failure the list is NULL. */
static void append(PyObject **list, PyObject *item)
{
    if (!item || PyList_Append(*list, item) < 0)
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *describe_plugin(size_t index)
{
    const struct plugin *plugin = &loaded.plugins[index];
    PyObject *hooks = PyList_New(0), *states = PyList_New(0);
    for (size_t i = 0; hooks && i < plugin->kind->hook_count; i++)
        if (plugin->table.hooks[i].function)
            append(&hooks, PyUnicode_FromString(plugin->kind->hooks[i].name));

    for (size_t i = 0; states && i < plugin->options.state_count; i++) {
        char *name = job_plugin_state_name(loaded.plugins, index, i);
        append(&states,
               Py_BuildValue("(sN)", name, PyBool_FromLong(plugin->options.states[i].starts_as_weights)));
        free(name);
    }
    return Py_BuildValue("(sNN)", plugin->entry->name, hooks, states);
}

static PyObject *open_plugins(PyObject *module, PyObject *unused)
{
    const JobSpec *job = binding_job();
    if (!job)
        return NULL;

    Py_DECREF(close_plugins(module, unused));
    loaded.job = message_copy(job);
    loaded.count = job->n_callbacks;
    loaded.plugins = memory_new(loaded.count, sizeof *loaded.plugins);
    struct diagnostics diagnostics = {0};
    backtrace_begin_watching();
    job_plugin_open_callbacks(loaded.job, &diagnostics, loaded.plugins);
    backtrace_end_watching();

    struct error err;
    enum status status = diagnostics_status(&diagnostics, &err);
    diagnostics_free(&diagnostics);
    if (status != STATUS_OK) {
        Py_DECREF(close_plugins(module, unused));
        return binding_raise(status, &err);
    }

    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < loaded.count; i++)
        append(&list, describe_plugin(i));
    return list;
}

/* -1, with an exception, if there is none of that name. */
static int find_hook(const char *name)
{
    for (size_t i = 0; i < plugin_kind_callback.hook_count; i++)
        if (strcmp(name, plugin_kind_callback.hooks[i].name) == 0)
            return (int)i;
    PyErr_Format(PyExc_ValueError, "there is no hook %s", name);
    return -1;
}

/* `numbers` are an epoch's losses, or the values of metrics, whose names follow one another in `bytes`. Text
 * is a bytes object, which a NUL follows. */
static enum status call_hook(const struct plugin *plugin, int hook, PyObject *host, ProtobufCBinaryData bytes,
                             Py_buffer numbers, struct error *err)
{
    size_t count = (size_t)numbers.len / sizeof(double);
    struct hook_arguments arguments = {.message = (const char *)bytes.data,
                                       .outputs = {numbers.buf, count},
                                       .state = bytes.data,
                                       .state_size = bytes.len,
                                       .values = numbers.buf};
    for (size_t at = 0; hook == TROUPE_ID_on_log && at < bytes.len && arguments.count < count;
         at += strlen(arguments.message + at) + 1)
        *APPEND(arguments.names, arguments.count) = arguments.message + at;

    struct hosted_trainer trainer = binding_trainer(host);
    backtrace_begin_watching();
    enum status status = callback_call(plugin, hook, &trainer.handle, &arguments, &trainer.result, err);
    backtrace_end_watching();
    free(arguments.names);
    return status;
}

static PyObject *fire(PyObject *module, PyObject *arguments)
{
    (void)module;
    Py_ssize_t index;
    const char *name;
    PyObject *host;
    Py_buffer bytes, numbers;
    if (!PyArg_ParseTuple(arguments, "nsOy*y*", &index, &name, &host, &bytes, &numbers))
        return NULL;

    struct error err;
    enum status status = STATUS_OK;
    ProtobufCBinaryData given = {(size_t)bytes.len, bytes.buf};
    int hook = find_hook(name);
    if ((size_t)index >= loaded.count)
        status = error_set(&err, STATUS_FAILED, "this Loop has ended");
    else if (hook >= 0)
        status = call_hook(&loaded.plugins[index], hook, host, given, numbers, &err);
    PyBuffer_Release(&numbers);
    PyBuffer_Release(&bytes);

    if (PyErr_Occurred())
        return NULL;
    return status == STATUS_OK ? Py_NewRef(Py_None) : binding_raise(status, &err);
}

/* Releases `contents`, which are the piece's bytes. */
static PyObject *send_piece(struct program *program, const char *name, Py_buffer *contents,
                            struct file_piece piece, enum file_use use)
{
    struct error err;
    enum status status;
    piece.bytes = (ProtobufCBinaryData){(size_t)contents->len, contents->buf};
    WITHOUT_GIL(status = program_send_file(program, name, piece, use, &err));
    PyBuffer_Release(contents);
    return status == STATUS_OK ? Py_NewRef(Py_None) : binding_raise(status, &err);
}

static PyObject *send_file(PyObject *module, PyObject *arguments)
{
    (void)module;
    const char *name;
    Py_buffer contents;
    int is_appended;
    struct program *program = binding_program();
    if (!program || !PyArg_ParseTuple(arguments, "sy*p", &name, &contents, &is_appended))
        return NULL;
    return send_piece(program, name, &contents, (struct file_piece){.is_last = true},
                      is_appended ? FILE_APPENDED : FILE_REPLACED);
}

static PyObject *send_weights(PyObject *module, PyObject *arguments)
{
    (void)module;
    const char *name;
    Py_buffer contents;
    unsigned long long offset;
    int is_last;
    struct program *program = binding_program();
    if (!program || !PyArg_ParseTuple(arguments, "zy*Kp", &name, &contents, &offset, &is_last))
        return NULL;
    return send_piece(program, name ? name : OUTPUT_MODEL, &contents,
                      (struct file_piece){.offset = offset, .is_last = is_last},
                      name ? FILE_WEIGHTS : FILE_MODEL);
}

static PyObject *list_hooks(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    const struct plugin_kind *kind = &plugin_kind_callback;
    PyObject *hooks = PyList_New(0);
    for (size_t i = 0; hooks && i < kind->hook_count; i++) {
        bool is_joinables = false;
        for (const int *hook = kind->together; *hook >= 0; hook++)
            is_joinables |= (size_t)*hook == i;

        PyObject *forms = PyList_New(0);
        for (const char *const *form = kind->hooks[i].forms; forms && *form; form++)
            append(&forms, PyUnicode_FromString(*form));
        append(&hooks, Py_BuildValue("(sNN)", kind->hooks[i].name, forms, PyBool_FromLong(is_joinables)));
    }
    return hooks;
}

PyMethodDef binding_callback_methods[] = {
    {"hooks", list_hooks, METH_NOARGS, NULL},
    {"open_plugins", open_plugins, METH_NOARGS, NULL},
    {"close_plugins", close_plugins, METH_NOARGS, NULL},
    {"fire", fire, METH_VARARGS, NULL},
    {"send_file", send_file, METH_VARARGS, NULL},
    {"send_weights", send_weights, METH_VARARGS, NULL},
    {0},
};
