#include "tests/fuzz/properties.h"

#include "base/memory.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "worker/checkpoint/safetensors.h"
#include "worker/data/array.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Returns whether the text was accepted. */
static bool reprint(const char *bytes, size_t size, struct text *out)
{
    struct faults faults = {0};
    JobSpec *job = job_parse(&(struct job_text){"/jobs/job.yaml", bytes, .size = size}, &faults);
    bool accepted = faults.count == 0;
    assert(accepted ? job != NULL : strncmp(text_string(&faults.lines), "/jobs/job.yaml:", 15) == 0);
    if (accepted)
        job_write(job, out);

    message_free(job);
    faults_free(&faults);
    return accepted;
}

bool job_holds(const unsigned char *bytes, size_t size)
{
    struct text first = {0}, second = {0};
    bool accepted = reprint((const char *)bytes, size, &first);
    if (accepted) {
        bool accepted_again = reprint(first.data, first.length, &second);
        assert(accepted_again && strcmp(text_string(&first), text_string(&second)) == 0);
    }
    text_free(&first);
    text_free(&second);
    return accepted;
}

bool array_holds(const unsigned char *bytes, size_t size)
{
    struct array array;
    struct error err = {""};
    if (array_parse((struct mapping){bytes, size}, &array, &err) != STATUS_OK) {
        assert(err.message[0]);
        return false;
    }

    bool has_data = array.rows > 0 && array.columns > 0;
    float *row = memory_new(has_data ? array.columns : 0, sizeof *row);
    for (size_t i = 0; has_data && i < array.rows; i++) {
        array_read_row(&array, i, row);
        float last = (float)array_at(&array, i, array.columns - 1);
        assert(last == row[array.columns - 1] || isnan(last));
    }
    assert(array_find_unusable_row(&array) <= array.rows);

    free(row);
    array_close(&array);
    return true;
}

bool safetensors_holds(const unsigned char *bytes, size_t size)
{
    struct safetensors file;
    struct error err = {""};
    if (safetensors_parse((struct mapping){bytes, size}, &file, &err) != STATUS_OK) {
        assert(err.message[0]);
        return false;
    }

    for (const struct stored_tensor *tensor = file.tensors; tensor < file.tensors + file.count; tensor++) {
        assert(tensor->data >= bytes && tensor->data + tensor->count * tensor->element.size <= bytes + size);
        assert(safetensors_find(&file, tensor->name) == tensor);
        assert(elements_find_unusable(tensor->element, tensor->data, tensor->count) <= tensor->count);
    }
    safetensors_close(&file);
    return true;
}
