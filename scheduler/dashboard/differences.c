#include "scheduler/dashboard/differences.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/string_map.h"
#include "rpc/job/document.h"
#include "scheduler/dashboard/json_values.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* A dotted key's value in each job; NULL where it is not set. */
struct row {
    char *values[DIFFERENCES_MAX_JOBS];
};

struct table {
    struct string_map rows;
    size_t job_count;
    bool is_read[DIFFERENCES_MAX_JOBS];
};

/* NULL if it cannot be read. The reason is dropped, since it may quote the file. */
static struct node *read_description(const char *folder)
{
    char *path = path_join(folder, "job.yaml");
    struct text text = {0};
    struct diagnostics diagnostics = {0};
    struct error err;
    struct node *root = file_read(path, DOCUMENT_MAX_BYTES, &text, &err) == STATUS_OK
                            ? document_parse(text_string(&text), text.length, &diagnostics)
                            : NULL;
    diagnostics_free(&diagnostics);
    text_free(&text);
    free(path);
    return root;
}

/* Such a list, like a model's sizes or a command, reads best as one value. */
static bool is_list_of_scalars(const struct node *node)
{
    bool is_flat = node->kind == NODE_LIST;
    for (size_t i = 0; is_flat && i < node->count; i++)
        is_flat = node->children[i]->kind == NODE_SCALAR;
    return is_flat;
}

static char *format_list(const struct node *list)
{
    struct text text = {0};
    text_printf(&text, "[");
    for (size_t i = 0; i < list->count; i++) {
        const char *item = list->children[i]->text, *separator = i ? ", " : "";
        if (!*item || strpbrk(item, ",\"")) /* or two lists could look alike */
            write_json_string(separator, item, &text);
        else
            text_printf(&text, "%s%s", separator, item);
    }
    text_printf(&text, "]");
    return text.data;
}

static void add_node(struct table *table, size_t job, const char *key, const struct node *node)
{
    if (node->kind == NODE_SCALAR || is_list_of_scalars(node)) {
        struct row *row = string_map_get_or_create(&table->rows, key, sizeof *row);
        free(row->values[job]); /* a name with a dot in it can repeat a key */
        row->values[job] = node->kind == NODE_SCALAR ? string_copy(node->text) : format_list(node);
        return;
    }

    for (size_t i = 0; i < node->count; i++) {
        const struct node *child = node->children[i];
        char *inner = node->kind == NODE_MAP ? string_format("%s%s%s", key, *key ? "." : "", child->name)
                                             : string_format("%s.%zu", key, i);
        add_node(table, job, inner, child);
        free(inner);
    }
}

static bool is_same(const char *a, const char *b)
{
    return a && b ? strcmp(a, b) == 0 : a == b;
}

static bool differs(const struct table *table, const struct row *row)
{
    for (size_t job = 0; job < table->job_count; job++)
        for (size_t other = 0; other < job; other++)
            if (table->is_read[job] && table->is_read[other] &&
                !is_same(row->values[job], row->values[other]))
                return true;
    return false;
}

static bool is_private(const char *key)
{
    return strcmp(key, "env") == 0 || strncmp(key, "env.", strlen("env.")) == 0;
}

/* The place of the first job with that value. Unlike a hash, it gives nothing to test guesses against. */
static size_t first_with_value(const struct row *row, const char *value)
{
    size_t job = 0;
    while (!is_same(row->values[job], value))
        job++;
    return job;
}

static void write_row(const struct table *table, const char *key, const struct row *row, struct text *out)
{
    write_json_string("{\"key\": ", key, out);
    text_printf(out, ", \"values\": [");
    for (size_t job = 0; job < table->job_count; job++) {
        const char *value = row->values[job], *separator = job ? ", " : "";
        if (value && is_private(key))
            text_printf(out, "%s%zu", separator, first_with_value(row, value));
        else
            write_json_string(separator, value, out);
    }
    text_printf(out, "]}");
}

static void write_table(const struct table *table, struct text *out)
{
    text_printf(out, "{\"is_read\": [");
    for (size_t job = 0; job < table->job_count; job++)
        text_printf(out, "%s%s", job ? ", " : "", table->is_read[job] ? "true" : "false");

    text_printf(out, "], \"keys\": [");
    struct map_item **rows = string_map_items(&table->rows);
    for (size_t i = 0, written = 0; rows[i]; i++) {
        if (differs(table, rows[i]->value)) {
            text_printf(out, "%s", written++ ? ", " : "");
            write_row(table, rows[i]->key, rows[i]->value, out);
        }
    }
    text_printf(out, "]}");
    free(rows);
}

static void free_row(void *value)
{
    struct row *row = value;
    for (size_t job = 0; job < DIFFERENCES_MAX_JOBS; job++)
        free(row->values[job]);
    free(row);
}

void differences_write_json(const struct strings *folders, struct text *out)
{
    assert(folders->count <= DIFFERENCES_MAX_JOBS);
    struct table table = {.job_count = folders->count};
    for (size_t job = 0; job < folders->count; job++) {
        struct node *root = read_description(folders->items[job]);
        table.is_read[job] = root && root->kind == NODE_MAP;
        if (table.is_read[job])
            add_node(&table, job, "", root);
        node_destroy(root);
    }
    write_table(&table, out);
    string_map_free(&table.rows, free_row);
}
