/* What a program calls between joining and ending. */
#include "worker/python/binding.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct program *binding_begin_call(PyObject *arguments, const char *format, ...)
{
    va_list outputs;
    va_start(outputs, format);
    bool is_parsed = PyArg_VaParse(arguments, format, outputs);
    va_end(outputs);
    return is_parsed ? binding_program() : NULL;
}

/* Boundaries */

FUNCTION(boundary)
{
    int is_inside_step;
    struct program *program = binding_begin_call(arguments, "p", &is_inside_step);
    if (!program)
        return NULL;

    struct error err;
    enum status status;
    WITHOUT_GIL(status = program_boundary(program, is_inside_step, &err));
    return binding_result(status, &err);
}

FUNCTION(rest)
{
    int is_stored;
    struct program *program = binding_begin_call(arguments, "p", &is_stored);
    if (!program)
        return NULL;

    struct error err;
    enum status status;
    WITHOUT_GIL(status = program_rest(program, is_stored, &err));
    return binding_result(status, &err);
}

FUNCTION(request_checkpoint)
{
    struct program *program = binding_begin_call(arguments, "");
    if (!program)
        return NULL;
    program_request_checkpoint(program);
    Py_RETURN_NONE;
}

FUNCTION(unfreeze)
{
    struct error err;
    struct program *program = binding_begin_call(arguments, "");
    return program ? binding_result(program_unfreeze(program, &err), &err) : NULL;
}

FUNCTION(note_done)
{
    struct program *program = binding_begin_call(arguments, "");
    if (!program)
        return NULL;
    program_note_done(program);
    Py_RETURN_NONE;
}

FUNCTION(catch_sigterm)
{
    int is_caught;
    struct error err;
    return binding_begin_call(arguments, "p", &is_caught)
               ? binding_result(program_catch_sigterm(is_caught, &err), &err)
               : NULL;
}

/* Gradients */

FUNCTION(begin_round)
{
    Py_ssize_t round, rounds;
    struct program *program = binding_begin_call(arguments, "nn", &round, &rounds);
    if (!program)
        return NULL;
    program_begin_round(program, (size_t)round, (size_t)rounds);
    Py_RETURN_NONE;
}

FUNCTION(acquire_gradient)
{
    Py_ssize_t tensor;
    struct program *program = binding_begin_call(arguments, "n", &tensor);
    if (!program)
        return NULL;

    float *memory;
    bool accumulates = false;
    WITHOUT_GIL(memory = program_acquire_gradient(program, (size_t)tensor, &accumulates));
    return Py_BuildValue("(NO)", PyLong_FromVoidPtr(memory), accumulates ? Py_True : Py_False);
}

FUNCTION(release_gradient)
{
    Py_ssize_t tensor;
    struct program *program = binding_begin_call(arguments, "n", &tensor);
    if (!program)
        return NULL;
    WITHOUT_GIL(program_release_gradient(program, (size_t)tensor));
    Py_RETURN_NONE;
}

FUNCTION(end_round)
{
    int is_last;
    struct program *program = binding_begin_call(arguments, "p", &is_last);
    if (!program)
        return NULL;
    WITHOUT_GIL(program_end_round(program, is_last));
    Py_RETURN_NONE;
}

FUNCTION(summed_gradient)
{
    Py_ssize_t tensor;
    struct program *program = binding_begin_call(arguments, "n", &tensor);
    return program ? PyLong_FromVoidPtr((void *)program_summed_gradient(program, (size_t)tensor)) : NULL;
}

/* Other attempts, and votes */

FUNCTION(set_stream)
{
    PyObject *address;
    struct program *program = binding_begin_call(arguments, "O", &address);
    void *stream = program ? PyLong_AsVoidPtr(address) : NULL;
    if (PyErr_Occurred())
        return NULL;
    program_set_stream(program, stream);
    Py_RETURN_NONE;
}

FUNCTION(has_failed_attempt)
{
    struct program *program = binding_begin_call(arguments, "");
    return program ? PyBool_FromLong(program_has_failed_attempt(program)) : NULL;
}

static bool append_bytes(struct text *text, PyObject *object)
{
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, PyBUF_SIMPLE) < 0)
        return false;
    text_append(text, buffer.buf, (size_t)buffer.len);
    PyBuffer_Release(&buffer);
    return true;
}

/* Frees the text. */
static PyObject *to_bytearray(struct text *text)
{
    PyObject *bytes = PyByteArray_FromStringAndSize(text_string(text), (Py_ssize_t)text->length);
    text_free(text);
    return bytes;
}

FUNCTION(broadcast)
{
    const char *purpose;
    PyObject *ours;
    Py_ssize_t root;
    struct text bytes = {0};
    struct program *program = binding_begin_call(arguments, "sOn", &purpose, &ours, &root);
    if (!program || !append_bytes(&bytes, ours))
        return NULL;

    WITHOUT_GIL(program_broadcast(program, (size_t)root, &bytes, purpose));
    return to_bytearray(&bytes);
}

FUNCTION(all_gather)
{
    const char *purpose;
    PyObject *ours;
    struct text bytes = {0};
    struct program *program = binding_begin_call(arguments, "sO", &purpose, &ours);
    if (!program || !append_bytes(&bytes, ours))
        return NULL;

    const struct process_group *group = elastic_group(program_engine(program));
    struct text *all = memory_new(group->world_size, sizeof *all);
    all[group->rank] = bytes;
    WITHOUT_GIL(program_all_gather(program, all, purpose));

    PyObject *list = PyList_New((Py_ssize_t)group->world_size);
    for (size_t rank = 0; rank < group->world_size; rank++) {
        PyObject *part = to_bytearray(&all[rank]);
        if (!list)
            Py_XDECREF(part);
        else if (!part || PyList_SetItem(list, (Py_ssize_t)rank, part) < 0)
            Py_CLEAR(list);
    }
    free(all);
    return list;
}

FUNCTION(gather_parameters)
{
    struct program *program = binding_begin_call(arguments, "");
    if (!program)
        return NULL;
    WITHOUT_GIL(program_gather_parameters(program));
    Py_RETURN_NONE;
}

FUNCTION(vote)
{
    const char *operation;
    PyObject *array;
    int is_step;
    Py_buffer values;
    struct program *program = binding_begin_call(arguments, "sOp", &operation, &array, &is_step);
    if (!program || PyObject_GetBuffer(array, &values, PyBUF_WRITABLE) < 0)
        return NULL;

    struct error err;
    enum status status;
    size_t count = (size_t)values.len / sizeof(double);
    WITHOUT_GIL(status = program_vote(program, operation, values.buf, count, is_step, &err));
    PyBuffer_Release(&values);
    return binding_result(status, &err);
}

/* Events */

FUNCTION(record_step)
{
    long long epoch, samples, world_size;
    StepRecord step = STEP_RECORD__INIT;
    struct program *program = binding_begin_call(arguments, "LddLLd", &epoch, &step.loss, &step.lr, &samples,
                                                 &world_size, &step.loss_scale);
    if (!program)
        return NULL;

    step.epoch = epoch;
    step.samples = samples;
    step.world_size = world_size;
    step.grad_norm = NAN; /* only the program knows whether it wants one */
    if (step.loss_scale != 1)
        step.scaling_case = STEP_RECORD__SCALING_LOSS_SCALE;
    program_record_step(program, &step);
    Py_RETURN_NONE;
}

FUNCTION(record_metric)
{
    long long step;
    MetricRecord metric = METRIC_RECORD__INIT;
    struct program *program = binding_begin_call(arguments, "Lsd", &step, &metric.name, &metric.value);
    if (!program)
        return NULL;

    metric.step = step;
    program_record_metric(program, &metric);
    Py_RETURN_NONE;
}

FUNCTION(record_validation)
{
    long long epoch, samples;
    ValidationRecord validation = VALIDATION_RECORD__INIT;
    struct program *program = binding_begin_call(arguments, "LdL", &epoch, &validation.val_loss, &samples);
    if (!program)
        return NULL;

    validation.epoch = epoch;
    validation.samples = samples;
    program_record_validation(program, &validation);
    Py_RETURN_NONE;
}

FUNCTION(set_step)
{
    long long step;
    struct program *program = binding_begin_call(arguments, "L", &step);
    if (!program)
        return NULL;

    program_set_step(program, step);
    Py_RETURN_NONE;
}

FUNCTION(enter_phase)
{
    const char *name;
    struct program *program = binding_begin_call(arguments, "s", &name);
    if (!program)
        return NULL;

    for (enum phase phase = 0; phase < PHASE_COUNT; phase++) {
        if (strcmp(name, phase_name(phase)) == 0) {
            profile_enter(program_profile(program), phase);
            Py_RETURN_NONE;
        }
    }
    return PyErr_Format(PyExc_ValueError, "there is no phase %s", name);
}

/* Where this worker stands */

FUNCTION(group)
{
    struct program *program = binding_begin_call(arguments, "");
    if (!program)
        return NULL;

    const struct process_group *group = elastic_group(program_engine(program));
    return Py_BuildValue("(Knn)", (unsigned long long)group->generation, (Py_ssize_t)group->rank,
                         (Py_ssize_t)group->world_size);
}

FUNCTION(node)
{
    struct program *program = binding_begin_call(arguments, "");
    if (!program)
        return NULL;

    const struct replica *replica = elastic_replica(program_engine(program));
    return PyLong_FromUnsignedLong(replica->partition.nodes[replica->group.rank]);
}

FUNCTION(local_rank)
{
    struct program *program = binding_begin_call(arguments, "");
    if (!program)
        return NULL;

    const struct replica *replica = elastic_replica(program_engine(program));
    size_t count = 0;
    for (size_t rank = 0; rank < replica->group.rank; rank++)
        count += replica->partition.nodes[rank] == replica->partition.nodes[replica->group.rank];
    return PyLong_FromSize_t(count);
}

FUNCTION(held_tensors)
{
    struct program *program = binding_begin_call(arguments, "");
    if (!program)
        return NULL;

    const struct replica *replica = elastic_replica(program_engine(program));
    const struct partition *partition = &replica->partition;
    if (!partition_is_sharded(partition))
        Py_RETURN_NONE;

    PyObject *flags = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)partition->sharding->tensors.count);
    for (size_t i = 0; flags && i < partition->sharding->tensors.count; i++)
        PyBytes_AsString(flags)[i] = partition_holds_tensor(partition, replica->group.rank, i) ? 1 : 0;
    return flags;
}

FUNCTION(step)
{
    struct program *program = binding_begin_call(arguments, "");
    return program ? PyLong_FromLongLong(program_step(program)) : NULL;
}

PyMethodDef binding_operation_methods[] = {
    METHOD(boundary),
    METHOD(rest),
    METHOD(request_checkpoint),
    METHOD(unfreeze),
    METHOD(note_done),
    METHOD(catch_sigterm),
    METHOD(begin_round),
    METHOD(acquire_gradient),
    METHOD(release_gradient),
    METHOD(end_round),
    METHOD(summed_gradient),
    METHOD(set_stream),
    METHOD(has_failed_attempt),
    METHOD(broadcast),
    METHOD(all_gather),
    METHOD(gather_parameters),
    METHOD(vote),
    METHOD(record_step),
    METHOD(record_metric),
    METHOD(record_validation),
    METHOD(set_step),
    METHOD(enter_phase),
    METHOD(group),
    METHOD(node),
    METHOD(local_rank),
    METHOD(held_tensors),
    METHOD(step),
    {0},
};
