/* What a program calls to move its own tensors between workers, as at ZeRO stage 3. */
#include "worker/python/binding.h"

#include "base/memory.h"

#include <stdlib.h>

/* Each item has a rank, an address and a count of bytes. Returns false with an exception. */
static bool read_buffers(PyObject *list, struct p2p_op **ops, size_t *count)
{
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        int peer;
        unsigned long long address;
        Py_ssize_t bytes;
        if (!PyArg_ParseTuple(PyList_GetItem(list, i), "iKn", &peer, &address, &bytes))
            return false;
        *APPEND(*ops, *count) = (struct p2p_op){peer, (void *)(uintptr_t)address, (size_t)bytes};
    }
    return true;
}

FUNCTION(start_transfers)
{
    PyObject *sends, *receives;
    struct program *program =
        binding_begin_call(arguments, "O!O!", &PyList_Type, &sends, &PyList_Type, &receives);
    if (!program)
        return NULL;

    const struct process_group *group = elastic_group(program_engine(program));
    struct p2p_batch batch = {.rank = group->rank, .world_size = group->world_size};
    uint64_t ticket = 0;
    if (read_buffers(sends, &batch.sends, &batch.send_count) &&
        read_buffers(receives, &batch.receives, &batch.receive_count))
        WITHOUT_GIL(ticket = program_start_transfers(program, &batch));
    p2p_batch_clear(&batch);
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(ticket);
}

FUNCTION(start_sums)
{
    PyObject *list;
    struct program *program = binding_begin_call(arguments, "O!", &PyList_Type, &list);
    struct p2p_op *buffers = NULL;
    size_t count = 0;
    bool is_read = program && read_buffers(list, &buffers, &count);

    struct operation *sums = memory_new(count, sizeof *sums);
    for (size_t i = 0; i < count; i++)
        sums[i] = (struct operation){OPERATION_REDUCE,        ITEM_FLOAT,
                                     buffers[i].buffer,       .count = buffers[i].bytes / sizeof(float),
                                     .root = buffers[i].peer, .purpose = "the sum of a gradient"};
    uint64_t ticket = 0;
    if (is_read)
        WITHOUT_GIL(ticket = program_start(program, sums, count));
    free(sums);
    free(buffers);
    return is_read ? PyLong_FromUnsignedLongLong(ticket) : NULL;
}

FUNCTION(wait_for)
{
    unsigned long long ticket;
    struct program *program = binding_begin_call(arguments, "K", &ticket);
    if (!program)
        return NULL;
    WITHOUT_GIL(program_wait(program, ticket));
    Py_RETURN_NONE;
}

static PyObject *list_holders(const struct partition *partition, size_t tensor, const size_t *live_ranks)
{
    PyObject *list = PyList_New(0);
    for (size_t copy = 0; list && copy < partition->copies; copy++) {
        size_t rank = live_ranks[partition_holder(partition, partition_shard_of(partition, tensor), copy)];
        PyObject *number = PyLong_FromSize_t(rank);
        if (!number || (rank != SIZE_MAX && PyList_Append(list, number) < 0))
            Py_CLEAR(list);
        Py_XDECREF(number);
    }
    return list;
}

FUNCTION(holders)
{
    struct program *program = binding_begin_call(arguments, "");
    if (!program)
        return NULL;

    const struct partition *partition = &elastic_replica(program_engine(program))->partition;
    size_t *live_ranks = elastic_live_ranks(program_engine(program));
    PyObject *all = PyList_New((Py_ssize_t)partition->sharding->tensors.count);
    for (size_t i = 0; all && i < partition->sharding->tensors.count; i++) {
        PyObject *list = list_holders(partition, i, live_ranks);
        if (!list || PyList_SetItem(all, (Py_ssize_t)i, list) < 0)
            Py_CLEAR(all);
    }
    free(live_ranks);
    return all;
}

PyMethodDef binding_transfer_methods[] = {
    METHOD(start_transfers), METHOD(start_sums), METHOD(wait_for), METHOD(holders), {0},
};
