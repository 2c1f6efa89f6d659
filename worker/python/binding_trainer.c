/* Answers <troupe/trainer.h> with the methods of a Python object, which have the same names. Once one has
 * raised, the exception stays set and later calls do nothing, until the hook returns and Python gets it. */
#include "worker/python/binding.h"

#include "base/memory.h"
#include "plugins/loader/callback.h"

#include <math.h>
#include <string.h>

/* `format` is Py_BuildValue's, for a tuple. The caller owns the result, which is NULL after an exception. */
static PyObject *ask(troupe_trainer *handle, const char *name, const char *format, ...)
{
    if (PyErr_Occurred())
        return NULL;

    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);

    PyObject *host = CONTAINER_OF(handle, struct hosted_trainer, handle)->host;
    PyObject *method = arguments ? PyObject_GetAttrString(host, name) : NULL;
    PyObject *answer = method ? PyObject_CallObject(method, arguments) : NULL;
    Py_XDECREF(method);
    Py_XDECREF(arguments);
    return answer;
}

/* Each of these takes an answer. */

static troupe_status take_status(PyObject *answer)
{
    Py_XDECREF(answer);
    return PyErr_Occurred() ? TROUPE_FAILED : TROUPE_OK;
}

static int64_t take_integer(PyObject *answer)
{
    int64_t integer = answer ? PyLong_AsLongLong(answer) : 0;
    Py_XDECREF(answer);
    return integer;
}

static double take_number(PyObject *answer)
{
    double number = answer ? PyFloat_AsDouble(answer) : NAN;
    Py_XDECREF(answer);
    return number;
}

/* The host keeps those bytes. NULL for None. */
static const void *take_bytes(PyObject *answer, size_t *size)
{
    bool has_bytes = answer && answer != Py_None;
    const void *bytes = has_bytes ? PyBytes_AsString(answer) : NULL;
    *size = has_bytes ? (size_t)PyBytes_Size(answer) : 0;
    Py_XDECREF(answer);
    return bytes;
}

/* The arguments of "O&" that show the plugin's memory to Python, for one call. */
#define VIEW(bytes, size) \
    view_of, &(struct view) \
    { \
        (void *)(bytes), (size) \
    }

struct view {
    char *bytes;
    size_t size;
};

static PyObject *view_of(void *argument)
{
    static char nothing;
    const struct view *view = argument;
    return PyMemoryView_FromMemory(view->size ? view->bytes : &nothing, (Py_ssize_t)view->size, PyBUF_WRITE);
}

/* Reading */

static int rank(troupe_trainer *handle)
{
    return (int)take_integer(ask(handle, __func__, "()"));
}

static int world_size(troupe_trainer *handle)
{
    return (int)take_integer(ask(handle, __func__, "()"));
}

static int epoch(troupe_trainer *handle)
{
    return (int)take_integer(ask(handle, __func__, "()"));
}

static int64_t step(troupe_trainer *handle)
{
    return take_integer(ask(handle, __func__, "()"));
}

static size_t samples(troupe_trainer *handle)
{
    return (size_t)take_integer(ask(handle, __func__, "()"));
}

static uint64_t peak_memory(troupe_trainer *handle)
{
    return (uint64_t)take_integer(ask(handle, __func__, "()"));
}

static double learning_rate(troupe_trainer *handle)
{
    return take_number(ask(handle, __func__, "()"));
}

static bool metric(troupe_trainer *handle, const char *name, double *value)
{
    PyObject *answer = ask(handle, __func__, "(z)", name);
    bool exists = answer && answer != Py_None;
    if (exists && value)
        *value = PyFloat_AsDouble(answer);
    Py_XDECREF(answer);
    return exists;
}

static double loss(troupe_trainer *handle)
{
    double value = NAN;
    metric(handle, "loss", &value);
    return value;
}

/* Parameters */

static const char *tensor_name(troupe_trainer *handle, size_t index)
{
    return take_bytes(ask(handle, __func__, "(K)", (unsigned long long)index), &(size_t){0});
}

static size_t tensor_size(troupe_trainer *handle, const char *name)
{
    return (size_t)take_integer(ask(handle, __func__, "(z)", name));
}

static const size_t *tensor_shape(troupe_trainer *handle, const char *name, size_t *dimensions)
{
    const size_t *shape = take_bytes(ask(handle, __func__, "(z)", name), dimensions);
    *dimensions /= sizeof *shape;
    return shape;
}

static troupe_status read_parameter(troupe_trainer *handle, const char *name, float *values, size_t count)
{
    return take_status(ask(handle, __func__, "(zO&)", name, VIEW(values, count * sizeof *values)));
}

static troupe_status read_gradient(troupe_trainer *handle, const char *name, float *values, size_t count)
{
    return take_status(ask(handle, __func__, "(zO&)", name, VIEW(values, count * sizeof *values)));
}

static bool tensor_is_frozen(troupe_trainer *handle, const char *name)
{
    return take_integer(ask(handle, __func__, "(z)", name));
}

static troupe_status write_parameter(troupe_trainer *handle, const char *name, const float *values,
                                     size_t count)
{
    if (!values)
        return troupe_fail(handle, "troupe_write_parameter was given no values");
    return take_status(ask(handle, __func__, "(zO&)", name, VIEW(values, count * sizeof *values)));
}

static troupe_status gradient_norm(troupe_trainer *handle, const char *name, double *norm)
{
    *norm = take_number(ask(handle, __func__, "(z)", name));
    return take_status(NULL);
}

/* On the device. The host gives each struct as its bytes. */

static bool gpu_stream(troupe_trainer *handle, void **stream)
{
    PyObject *answer = ask(handle, __func__, "()");
    bool has_gpu = answer && answer != Py_None;
    if (stream)
        *stream = has_gpu ? PyLong_AsVoidPtr(answer) : NULL;
    Py_XDECREF(answer);
    return has_gpu;
}

static troupe_slice take_slice(PyObject *answer)
{
    troupe_slice slice = {0};
    if (answer && PyBytes_Size(answer) == sizeof slice)
        memcpy(&slice, PyBytes_AsString(answer), sizeof slice);
    Py_XDECREF(answer);
    return slice;
}

static troupe_slice parameter_slice(troupe_trainer *handle, const char *name)
{
    return take_slice(ask(handle, __func__, "(z)", name));
}

static troupe_slice gradient_slice(troupe_trainer *handle, const char *name)
{
    return take_slice(ask(handle, __func__, "(z)", name));
}

/* It is called for every tensor in every step, so it does not go through Python. The host gave the engine
 * PyTorch's stream when it made the slice. */
static void lerp(troupe_trainer *handle, float *to, troupe_slice from, float weight)
{
    struct program *program = PyErr_Occurred() ? NULL : binding_program();
    struct device *device = program ? program_device(program) : NULL;
    if (device &&
        callback_can_lerp(to, from, weight, &CONTAINER_OF(handle, struct hosted_trainer, handle)->result))
        device->ops->lerp(device, to, vector_of(from.data, from.count, from.type), weight);
}

/* Tensor state */

static const troupe_state_part *state_parts(troupe_trainer *handle, troupe_tensor_state state, size_t *count)
{
    const troupe_state_part *parts = take_bytes(ask(handle, __func__, "(i)", state), count);
    *count /= sizeof *parts;
    return parts;
}

static troupe_status swap_tensor_state(troupe_trainer *handle, troupe_tensor_state state)
{
    return take_status(ask(handle, __func__, "(i)", state));
}

static troupe_status read_tensor_state(troupe_trainer *handle, troupe_tensor_state state, const char *name,
                                       float *values, size_t count)
{
    return take_status(ask(handle, __func__, "(izO&)", state, name, VIEW(values, count * sizeof *values)));
}

static troupe_status save_tensor_state(troupe_trainer *handle, troupe_tensor_state state, const char *file)
{
    return take_status(ask(handle, __func__, "(is)", state, file ? file : ""));
}

/* Requests */

static void log_metric(troupe_trainer *handle, const char *name, double value)
{
    take_status(ask(handle, "log", "(zd)", name, value));
}

static void request_stop(troupe_trainer *handle)
{
    take_status(ask(handle, __func__, "()"));
}

static void request_checkpoint(troupe_trainer *handle)
{
    take_status(ask(handle, __func__, "()"));
}

static void set_learning_rate(troupe_trainer *handle, double rate)
{
    take_status(ask(handle, __func__, "(d)", rate));
}

/* Collectives */

static troupe_status all_reduce(troupe_trainer *handle, double *values, size_t count,
                                troupe_reduction reduction)
{
    static const char *const names[] = {
        [TROUPE_SUM] = "sum", [TROUPE_MEAN] = "mean", [TROUPE_MIN] = "min", [TROUPE_MAX] = "max"};
    const char *name = (size_t)reduction < COUNT_OF(names) ? names[reduction] : NULL;
    return take_status(ask(handle, __func__, "(O&z)", VIEW(values, count * sizeof *values), name));
}

static troupe_status broadcast(troupe_trainer *handle, void *bytes, size_t size, int root)
{
    return take_status(ask(handle, __func__, "(O&i)", VIEW(bytes, size), root));
}

static troupe_status barrier(troupe_trainer *handle)
{
    return take_status(ask(handle, __func__, "()"));
}

/* State and files */

static void save_state(troupe_trainer *handle, const void *bytes, size_t size)
{
    take_status(ask(handle, __func__, "(O&)", VIEW(bytes, size)));
}

static void write_file(troupe_trainer *handle, const char *name, const void *bytes, size_t size)
{
    take_status(ask(handle, __func__, "(sO&)", name ? name : "", VIEW(bytes, size)));
}

static void append_file(troupe_trainer *handle, const char *name, const void *bytes, size_t size)
{
    take_status(ask(handle, __func__, "(sO&)", name ? name : "", VIEW(bytes, size)));
}

static void save_weights(troupe_trainer *handle, const char *name)
{
    take_status(ask(handle, __func__, "(s)", name ? name : ""));
}

/* The table */

static void fail(troupe_call *call, const char *format, va_list arguments)
{
    call_result_vfail(&CONTAINER_OF(call, struct hosted_trainer, handle.call)->result, format, arguments);
}

struct hosted_trainer binding_trainer(PyObject *host)
{
    /* In the table's order, so that the compiler notices when that grows. */
    static const troupe_trainer_api api = {rank,
                                           world_size,
                                           epoch,
                                           step,
                                           loss,
                                           peak_memory,
                                           log_metric,
                                           request_stop,
                                           samples,
                                           metric,
                                           learning_rate,
                                           tensor_name,
                                           tensor_size,
                                           tensor_shape,
                                           read_parameter,
                                           set_learning_rate,
                                           request_checkpoint,
                                           all_reduce,
                                           broadcast,
                                           barrier,
                                           read_gradient,
                                           save_state,
                                           write_file,
                                           append_file,
                                           save_weights,
                                           write_parameter,
                                           tensor_is_frozen,
                                           gradient_norm,
                                           gpu_stream,
                                           parameter_slice,
                                           gradient_slice,
                                           lerp,
                                           state_parts,
                                           swap_tensor_state,
                                           read_tensor_state,
                                           save_tensor_state};
    return (struct hosted_trainer){.handle = {{fail}, &api}, .host = host};
}
