/* What a peer asks of the scheduler. */
#include "worker/python/remote/peer.h"

#include "rpc/proto/json.h"
#include "rpc/proto/message.h"

#include <math.h>

/* At least `least` replies, which the caller frees; or false with an exception. */
static bool ask(struct peer *peer, const char *method, const void *request, size_t least, struct replies *out)
{
    struct error err;
    enum status status;
    WITHOUT_GIL(
        WITH_LOOP(peer, status = client_ask(&peer->library->client, method, request, least, out, &err)));
    if (status != STATUS_OK) {
        replies_free(out);
        python_raise(status, &err);
    }
    return status == STATUS_OK;
}

static bool copy_strings(PyObject *tuple, char ***items, size_t *count)
{
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++) {
        PyObject *bytes;
        if (!PyUnicode_FSConverter(PyTuple_GetItem(tuple, i), &bytes))
            return false;
        *APPEND(*items, *count) = string_copy(PyBytes_AsString(bytes));
        Py_DECREF(bytes);
    }
    return true;
}

/* From a Demand of placement.py. NULL with an exception. */
static Submission *read_demand(PyObject *demand, int seats)
{
    double cpus, gpus;
    const char *placement;
    PyObject *labels;
    unsigned group, seat;
    if (!PyArg_ParseTuple(demand, "ddsO!II", &cpus, &gpus, &placement, &PyTuple_Type, &labels, &group, &seat))
        return NULL;

    troupe_group_spec each = {seats ? seats : 1, (int32_t)cpus, .placement = placement};
    Submission *submission = submission_of_seats(seats ? JOB_KIND__GROUP : JOB_KIND__ACTOR, &each, 0);
    JobSpec *spec = submission->spec;
    submission->group = group;
    submission->seat = seat;
    spec->resources->cpu_share = cpus - floor(cpus);
    spec->resources->gpus = gpus;
    spec->python_actor = seats ? NULL : message_create(&python_actor_spec__descriptor);
    if (copy_strings(labels, &spec->labels, &spec->n_labels))
        return submission;
    message_free(submission);
    return NULL;
}

/* From a Process of placement.py. */
static bool read_process(PyObject *process, Submission *submission)
{
    JobSpec *spec = submission->spec;
    PyObject *command, *env, *folders;
    const char *name, *handle;
    Py_ssize_t size;
    int max_restarts;
    if (!PyArg_ParseTuple(process, "O!O!O!sy#ip", &PyTuple_Type, &command, &PyTuple_Type, &env, &PyTuple_Type,
                          &folders, &name, &handle, &size, &max_restarts, &submission->is_held) ||
        !copy_strings(command, &spec->python_actor->command, &spec->python_actor->n_command) ||
        !copy_strings(env, &spec->passed_env, &spec->n_passed_env) ||
        !copy_strings(folders, &spec->files, &spec->n_files))
        return false;

    struct text copy = {0};
    text_append(&copy, handle, (size_t)size);
    spec->python_actor->handle = message_bytes(&copy);
    spec->name = string_copy(name);
    if (spec->n_files > 0) { /* as a job file's `files: [.]` */
        spec->folder = spec->files[0];
        spec->files[0] = string_format("%s/.", spec->folder);
    }
    spec->recovery->max_restarts = max_restarts;
    return true;
}

/* `process` is None for a placement group of that many seats. */
PEER_METHOD(submit)
{
    PyObject *demand, *process;
    int seats;
    unsigned long long lease;
    struct peer *peer = peer_begin_call(self, arguments, "OOiK", &demand, &process, &seats, &lease);
    Submission *submission = peer ? read_demand(demand, seats) : NULL;
    if (!submission || (!seats && !read_process(process, submission))) {
        message_free(submission);
        return NULL;
    }

    struct error err;
    enum status status;
    uint32_t job;
    submission->lease = lease;
    WITHOUT_GIL(WITH_LOOP(peer, status = client_submit(&peer->library->client, submission, &job, &err)));
    message_free(submission);
    return status == STATUS_OK ? PyLong_FromUnsignedLong(job) : python_raise(status, &err);
}

PEER_METHOD(count_room)
{
    PyObject *demand;
    struct peer *peer = peer_begin_call(self, arguments, "O", &demand);
    Submission *submission = peer ? read_demand(demand, 0) : NULL;
    if (!submission)
        return NULL;

    PythonActorSpec *any = submission->spec->python_actor;
    *APPEND(any->command, any->n_command) = string_copy("python");
    struct replies replies;
    bool is_answered = ask(peer, "Room", submission, 1, &replies);
    PyObject *count = is_answered ? PyLong_FromLongLong(((const RoomReply *)replies.items[0])->actors) : NULL;
    replies_free(&replies);
    message_free(submission);
    return count;
}

PEER_METHOD(hold_cpus)
{
    int change;
    struct replies replies;
    CpuRequest request = CPU_REQUEST__INIT;
    struct peer *peer = peer_begin_call(self, arguments, "Ii", &request.job, &change);
    if (!peer)
        return NULL;
    request.change = (CpuRequest__Change)change;
    if (!ask(peer, "HoldCpus", &request, 1, &replies))
        return NULL;

    bool is_done = ((const CpuReply *)replies.items[0])->is_done;
    replies_free(&replies);
    return PyBool_FromLong(is_done);
}

PEER_METHOD(cancel)
{
    long long grace_ms;
    int waits;
    Cancellation request = CANCELLATION__INIT;
    struct peer *peer =
        peer_begin_call(self, arguments, "IsLp", &request.job, &request.reason, &grace_ms, &waits);
    if (!peer)
        return NULL;

    struct replies replies = {0};
    request.grace_ms = grace_ms;
    if (!waits)
        WITH_LOOP(peer, client_tell(&peer->library->client, "Cancel", &request, NULL, NULL));
    else if (!ask(peer, "Cancel", &request, 1, &replies))
        return NULL;
    replies_free(&replies);
    Py_RETURN_NONE;
}

PEER_METHOD(start)
{
    JobQuery request = JOB_QUERY__INIT;
    struct peer *peer = peer_begin_call(self, arguments, "I", &request.job);
    if (!peer)
        return NULL;

    WITH_LOOP(peer, client_tell(&peer->library->client, "Start", &request, NULL, NULL));
    Py_RETURN_NONE;
}

PEER_METHOD(find)
{
    struct replies replies;
    LocateRequest request = LOCATE_REQUEST__INIT;
    struct peer *peer = peer_begin_call(self, arguments, "s", &request.name);
    if (!peer || !ask(peer, "Locate", &request, 1, &replies))
        return NULL;

    const Location *location = replies.items[0];
    PyObject *found =
        Py_BuildValue("Iy#", location->job, location->handle.len ? (char *)location->handle.data : "",
                      (Py_ssize_t)location->handle.len);
    replies_free(&replies);
    return found;
}

/* The replies, as a JSON list. */
static PyObject *query(PyObject *self, PyObject *arguments, const char *method)
{
    struct replies replies;
    JobQuery request = JOB_QUERY__INIT;
    struct peer *peer = peer_begin_call(self, arguments, "|I", &request.job);
    if (!peer || !ask(peer, method, &request, 0, &replies))
        return NULL;

    struct text json = {0};
    for (size_t i = 0; i < replies.count; i++) {
        text_printf(&json, "%s", i > 0 ? "," : "");
        message_write_json(replies.items[i], &json);
    }
    PyObject *list = PyUnicode_FromFormat("[%s]", text_string(&json));
    text_free(&json);
    replies_free(&replies);
    return list;
}

PEER_METHOD(status)
{
    return query(self, arguments, "Status");
}

PEER_METHOD(nodes)
{
    return query(self, arguments, "Nodes");
}
