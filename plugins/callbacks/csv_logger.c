/* The stock `csv_logger` callback: a row each time that there are metrics, and a column for each name, laid
 * out as Lightning's CSVLogger does. Every worker keeps the table, so any of them can become the one that
 * writes it. */
#include <troupe/callback.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIXED_COLUMNS = 2 };

struct bytes {
    char *data;
    size_t size, capacity;
    bool is_out_of_memory;
};

struct logger {
    const char *file;
    struct bytes names; /* each ends with a NUL */
    struct bytes rows;  /* with only the columns that there were at the time */
    bool is_written;    /* by this worker, up to the latest row */
};

static void add(struct bytes *bytes, const void *more, size_t size)
{
    if (!bytes->data || size > bytes->capacity - bytes->size) {
        char *data = realloc(bytes->data, 2 * (bytes->size + size) + 1);
        bytes->is_out_of_memory |= !data;
        if (!data)
            return;
        bytes->data = data;
        bytes->capacity = 2 * (bytes->size + size) + 1;
    }
    if (size > 0)
        memcpy(bytes->data + bytes->size, more, size);
    bytes->size += size;
}

static troupe_status create(void **self, troupe_options *options)
{
    struct logger *logger = *self = calloc(1, sizeof *logger);
    if (!logger)
        return troupe_fail(options, "out of memory");
    logger->file = troupe_option_file(options, "file", "metrics.csv");
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    struct logger *logger = self;
    free(logger->names.data);
    free(logger->rows.data);
    free(logger);
    return TROUPE_OK;
}

/* NULL past the last. */
static const char *next_name(const struct logger *logger, const char *name)
{
    size_t at = name ? (size_t)(name - logger->names.data) + strlen(name) + 1 : 0;
    return at < logger->names.size ? logger->names.data + at : NULL;
}

static void add_heading(struct bytes *out, const char *name)
{
    bool is_quoted = strpbrk(name, ",\"\r\n") != NULL;
    add(out, ",\"", 1 + is_quoted);
    add(out, "'", strchr("=+-@\t\r", *name) != NULL); /* or a spreadsheet would take it for a formula */
    for (; *name; name++)
        add(out, *name == '"' ? "\"\"" : name, *name == '"' ? 2 : 1);
    add(out, "\"", is_quoted);
}

static troupe_status write_table(struct logger *logger, troupe_trainer *trainer)
{
    struct bytes table = {0};
    size_t columns = FIXED_COLUMNS;
    add(&table, "epoch,step", strlen("epoch,step"));
    for (const char *name = NULL; (name = next_name(logger, name)); columns++)
        add_heading(&table, name);
    add(&table, "\n", 1);

    for (size_t at = 0, cells = 1; at < logger->rows.size; at++) {
        char c = logger->rows.data[at];
        for (; c == '\n' && cells < columns; cells++)
            add(&table, ",", 1);
        cells = c == '\n' ? 1 : cells + (c == ',');
        add(&table, &c, 1);
    }

    if (!table.is_out_of_memory)
        troupe_write_file(trainer, logger->file, table.data, table.size);
    free(table.data);
    logger->is_written = true;
    return table.is_out_of_memory ? troupe_fail(trainer, "out of memory") : TROUPE_OK;
}

static void add_number(struct bytes *out, double value)
{
    char digits[32];
    int length = snprintf(digits, sizeof digits, "%.15g", value);
    if (strtod(digits, NULL) != value)
        length = snprintf(digits, sizeof digits, "%.17g", value);
    add(out, digits, (size_t)length);
}

static troupe_status log_row(void *self, troupe_trainer *trainer, const char *const *names,
                             const double *values, size_t count)
{
    struct logger *logger = self;
    for (size_t i = 0; i < count; i++) {
        const char *name = NULL;
        while ((name = next_name(logger, name)) && strcmp(name, names[i]) != 0)
            continue;
        if (!name)
            add(&logger->names, names[i], strlen(names[i]) + 1);
        logger->is_written &= name != NULL;
    }

    size_t start = logger->rows.size;
    add_number(&logger->rows, troupe_epoch(trainer));
    add(&logger->rows, ",", 1);
    add_number(&logger->rows, (double)troupe_step(trainer));
    for (const char *name = NULL; (name = next_name(logger, name));) {
        add(&logger->rows, ",", 1);
        for (size_t i = 0; i < count; i++)
            if (strcmp(name, names[i]) == 0)
                add_number(&logger->rows, values[i]);
    }
    add(&logger->rows, "\n", 1);

    if (logger->names.is_out_of_memory || logger->rows.is_out_of_memory)
        return troupe_fail(trainer, "out of memory");
    if (troupe_rank(trainer) != 0)
        return TROUPE_OK;
    if (!logger->is_written)
        return write_table(logger, trainer);
    troupe_append_file(trainer, logger->file, logger->rows.data + start, logger->rows.size - start);
    return TROUPE_OK;
}

static troupe_status rewrite(void *self, troupe_trainer *trainer)
{
    struct logger *logger = self;
    logger->is_written = false;
    return troupe_rank(trainer) == 0 && logger->rows.size > 0 ? write_table(logger, trainer) : TROUPE_OK;
}

/* The names, an empty one, then the rows. */
static troupe_status save(void *self, troupe_trainer *trainer)
{
    const struct logger *logger = self;
    troupe_save_state(trainer, logger->names.data, logger->names.size);
    troupe_save_state(trainer, "", 1);
    if (logger->rows.size > 0)
        troupe_save_state(trainer, logger->rows.data, logger->rows.size);
    return TROUPE_OK;
}

static troupe_status load(void *self, troupe_trainer *trainer, const void *state, size_t size)
{
    struct logger *logger = self;
    const char *gap = memrchr(state, '\0', size);
    if (!gap)
        return troupe_fail(trainer, "its saved state is malformed");

    size_t names = (size_t)(gap - (const char *)state);
    logger->names.size = logger->rows.size = 0;
    add(&logger->names, state, names);
    add(&logger->rows, gap + 1, size - names - 1);
    return TROUPE_OK;
}

TROUPE_CALLBACK("csv_logger", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
                TROUPE_HOOK(on_log, log_row), TROUPE_HOOK(on_membership_change, rewrite),
                TROUPE_HOOK(on_save_checkpoint, save), TROUPE_HOOK(on_load_checkpoint, load));
