#include "worker/node/writeback.h"

#include "base/clock.h"
#include "base/file.h"
#include "rpc/files/entry.h"
#include "rpc/proto/message.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SOON_MS = 500,
    LATER_MS = 5000,
    RETRY_MS = 30000,

    /* A file that stays open is sent whole each time, so the larger it is, the less often. */
    OPEN_BYTES_PER_MS = 1000,
    MAX_UNFINISHED_BYTES = 64 << 20, /* except in a final write-back */

    /* For a file that is rewritten often, and so must be caught between two writes. */
    SCANS_PER_FILE = 8,
    MAX_SCANS = 32,
    SCAN_PAUSE_US = 11000, /* more than a tick of the clock for file times */
};

struct change {
    const char *name;
    struct indexed_file *file;
    enum file_state state;
    struct file_version version; /* of what was sent */
    bool is_sent, is_copy;
};

struct round {
    struct writeback *writeback;
    struct exchange exchange;
    struct file_sender sender;
    struct string_map by_name;
    struct change **changes; /* in the order of sending */
    size_t count, next;
    struct change *current;
    int64_t scanned_at;
    int scans;
    bool is_incomplete;     /* a file that is finished, or may be, is not being sent */
    int64_t missing_since;  /* when the first such file was finished, if a small file may name it; or 0 */
    bool lacks_replacement; /* a new file was cut off, so the file that it replaces must not be removed */
};

static bool is_due(const struct indexed_file *file, int64_t now)
{
    return file->due <= now && file->next_try <= now;
}

bool writeback_is_due(const struct folder_index *index)
{
    struct map_item **items = string_map_items(&index->pending), **item = items;
    for (int64_t now = clock_milliseconds(); *item && !is_due((*item)->value, now);)
        item++;
    bool is_any = *item != NULL;
    free(items);
    return is_any;
}

int64_t writeback_horizon(const struct folder_index *index, int64_t began)
{
    struct map_item **items = string_map_items(&index->pending);
    for (struct map_item **item = items; *item; item++) {
        const struct file_version *local = &((const struct indexed_file *)(*item)->value)->local;
        began = local->mode && local->changed < began ? local->changed : began;
    }
    free(items);
    return began;
}

static void fail(struct round *round, struct change *change, const char *why)
{
    if (!round->writeback->failure.message[0])
        error_format(&round->writeback->failure, "%s", why);
    change->is_sent = false;
    change->file->next_try = clock_milliseconds() + RETRY_MS;
    round->is_incomplete = true;
}

static void note_missing(struct round *round, const struct indexed_file *file)
{
    round->is_incomplete = true;
    if (!round->writeback->is_final && (!round->missing_since || file->local.changed < round->missing_since))
        round->missing_since = file->local.changed;
}

static enum file_state classify(const struct round *round, const char *name, struct indexed_file *file,
                                const struct file_version *now)
{
    const struct writeback *writeback = round->writeback;
    return open_files_classify(writeback->open_files, name, file, now, writeback->is_final);
}

/* Choosing */

/* Whether to send the file now. If not, sets when to check again. A file that was opened recently may be
 * closed by the time that we read it. */
static bool is_worth_sending(struct round *round, struct indexed_file *file, enum file_state state,
                             int64_t now)
{
    bool is_already_sent = file_versions_are_equal(&file->local, &file->stored_partial);
    if (state == FILE_FINISHED || round->writeback->is_final)
        return true;

    if (state == FILE_IN_DOUBT && !file->stored.mode)
        note_missing(round, file);
    file->due = now + (state == FILE_UNFINISHED ? LATER_MS : SOON_MS);
    if (state == FILE_IN_DOUBT || state == FILE_OPENED)
        return state == FILE_OPENED && file->is_volatile;
    file->due = is_already_sent || file->next_partial <= now ? file->due : file->next_partial;
    return !is_already_sent && file->next_partial <= now &&
           (state == FILE_APPENDED || file->local.bytes <= MAX_UNFINISHED_BYTES);
}

/* Adds the file and its parent folders, whose modes and times are sent too. */
static void add_change(struct round *round, const char *name, struct indexed_file *file)
{
    char *path = string_copy(name);
    for (char *slash; file && !string_map_get(&round->by_name, path);) {
        struct map_item *slot = string_map_put(&round->by_name, path);
        struct change *change = slot->value = memory_new(1, sizeof *change);
        *change = (struct change){slot->key, .file = file};
        if (!file->local.mode || !(slash = strrchr(path, '/')))
            break;
        *slash = '\0';
        file = string_map_get(&round->writeback->index->files, path);
    }
    free(path);
}

/* Small files are sent first, before they can change to name large files that are not in our list. A folder
 * is sent before its contents, and removed after them. */
enum send_order { SEND_SMALL, SEND_LARGE, SEND_REMOVED };

static enum send_order send_order_of(const struct file_version *local)
{
    return !local->mode                                              ? SEND_REMOVED
           : S_ISREG(local->mode) && local->bytes > SMALL_FILE_BYTES ? SEND_LARGE
                                                                     : SEND_SMALL;
}

static void put_in_order(struct round *round)
{
    struct map_item **items = string_map_items(&round->by_name);
    for (enum send_order send_order = SEND_SMALL; send_order <= SEND_REMOVED; send_order++) {
        for (size_t i = 0, count = round->by_name.count; i < count; i++) {
            struct change *change = items[send_order == SEND_REMOVED ? count - 1 - i : i]->value;
            if (send_order_of(&change->file->local) == send_order)
                *APPEND(round->changes, round->count) = change;
        }
    }
    free(items);
}

static void choose_changes(struct round *round)
{
    const struct writeback *writeback = round->writeback;
    struct map_item **items = string_map_items(&writeback->index->pending);
    int64_t now = clock_milliseconds();
    for (struct map_item **item = items; *item; item++) {
        struct indexed_file *file = (*item)->value;
        if (!writeback->is_final && (file->next_try > now || (!file->local.mode && file->due > now))) {
            round->is_incomplete |= file->local.mode != 0;
            continue;
        }

        enum file_state state =
            S_ISREG(file->local.mode) ? classify(round, (*item)->key, file, &file->local) : FILE_FINISHED;
        if (is_worth_sending(round, file, state, now))
            add_change(round, (*item)->key, file);
        file->is_volatile |= state == FILE_OPENED && file->stored.mode;
        round->lacks_replacement |= writeback->is_final && writeback->open_files->has_ended_early &&
                                    state == FILE_UNFINISHED && !file->stored.mode;
    }
    free(items);
    put_in_order(round);
}

/* Sending */

static bool is_unchanged(int fd, const struct file_version *version)
{
    struct stat info; /* st_ctim is no use: it changes when a newer file takes the name */
    return fstat(fd, &info) == 0 && info.st_size == version->bytes &&
           timespec_nanoseconds(info.st_mtim) == version->modified;
}

/* The disk is quicker than the network, so a copy can fit between two writes when a transfer cannot. Without
 * disk space for a copy, the file itself is sent. Returns false if the file changed meanwhile. */
static bool take_copy(const struct round *round, struct change *change, struct outgoing_file *out)
{
    int copy = open(round->writeback->scratch, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    change->is_copy = copy >= 0 && disk_free_bytes(round->writeback->scratch) / 2 > out->entry->bytes &&
                      file_copy(out->fd, copy, "", &(struct error){0}) == STATUS_OK;
    bool is_good = is_unchanged(out->fd, &change->version);
    if (copy >= 0)
        close(change->is_copy ? out->fd : copy);
    out->fd = change->is_copy ? copy : out->fd;
    return is_good;
}

/* A small file that is newer than our list may name a file that is not in the list. It is deferred, but only
 * once. */
static bool is_newer_than_list(const struct change *change)
{
    const struct indexed_file *file = change->file;
    return send_order_of(&file->local) == SEND_SMALL && !file->is_volatile &&
           !file_versions_are_equal(&change->version, &file->local);
}

/* Whether the opened file can be sent. A file that changed after our latest scan may be open without our
 * knowing. */
static bool is_ready(struct round *round, struct change *change, struct outgoing_file *out)
{
    enum { CLOCK_SKEW_NS = 1000000000 }; /* a time this far ahead is a file server's, and tells nothing */
    struct stat info;
    if (fstat(out->fd, &info) != 0)
        return false;
    change->version = file_version_of(&info);
    change->state = classify(round, change->name, change->file, &change->version);
    out->entry->is_unfinished = change->state == FILE_UNFINISHED;
    if (round->writeback->is_final || change->state == FILE_APPENDED || change->state == FILE_UNFINISHED)
        return true;

    if (is_newer_than_list(change))
        return false;

    bool is_stable = change->version.changed < round->scanned_at ||
                     change->version.changed > clock_unix_microseconds() * 1000 + CLOCK_SKEW_NS;
    bool needs_copy = change->file->is_volatile && out->entry->bytes > STREAM_CHUNK_BYTES;
    return change->state == FILE_FINISHED && is_stable && out->entry->modified == change->version.modified &&
           (!needs_copy || take_copy(round, change, out));
}

static void open_regular(struct round *round, struct change *change, const char *path,
                         struct outgoing_file *out)
{
    for (int scans = 0;; scans++) {
        struct error err;
        if (outgoing_open(out, change->name, path, &err) != STATUS_OK)
            fail(round, change, err.message);
        if (!out->entry || is_ready(round, change, out))
            return;

        outgoing_close(out);
        if (is_newer_than_list(change)) {
            change->file->is_volatile = true;
            return;
        }
        if (scans == SCANS_PER_FILE || round->scans++ >= MAX_SCANS)
            return;
        usleep(SCAN_PAUSE_US);
        round->scanned_at = open_files_scan(round->writeback->open_files);
    }
}

static void open_change(struct round *round, struct change *change, struct outgoing_file *out)
{
    struct stat info;
    mode_t mode = change->file->local.mode;
    char *path = path_join(round->writeback->index->root, change->name);
    if (S_ISREG(mode)) {
        open_regular(round, change, path, out);
    } else if (mode && lstat(path, &info) == 0 && (info.st_mode & S_IFMT) == (mode & S_IFMT)) {
        change->version = file_version_of(&info);
        out->entry = entry_describe(change->name, path, &info);
    } else if (!mode && !round->is_incomplete && !round->lacks_replacement) {
        out->entry = message_create(&file_entry__descriptor);
        out->entry->name = string_copy(change->name);
        out->entry->kind = FILE_KIND__REMOVED;
    }
    change->is_sent = out->entry != NULL;
    bool is_missing = mode && !change->is_sent && change->state != FILE_OPENED;
    round->is_incomplete |= is_missing;
    if (is_missing && send_order_of(&change->file->local) == SEND_LARGE &&
        change->file->next_try <= clock_milliseconds())
        note_missing(round, change->file);
    free(path);
}

static enum status open_next(void *context, struct outgoing_file *out, struct error *err)
{
    (void)err;
    struct round *round = context;
    while (!out->entry && round->next < round->count)
        open_change(round, round->current = round->changes[round->next++], out);
    return STATUS_OK;
}

static bool confirm(void *context, int fd, const char *failure)
{
    struct round *round = context;
    struct change *change = round->current;
    bool must_be_whole = change->state == FILE_FINISHED;
    bool has_changed = !change->is_copy && !is_unchanged(fd, &change->version);
    if (failure && !has_changed) {
        struct error err;
        error_format(&err, "read %s: %s", change->name, failure);
        fail(round, change, err.message);
    } else if (failure || (must_be_whole && has_changed)) {
        change->is_sent = false;
        change->file->is_volatile = true;
        note_missing(round, change->file);
    }
    return change->is_sent;
}

static void pump(void *context)
{
    struct round *round = context;
    sender_pump(&round->sender, round->exchange.stream, &(struct error){0}); /* failures come to `confirm` */
    if (round->sender.is_done) {
        FileBatch last = FILE_BATCH__INIT;
        last.is_last = true;
        last.missing_since = round->missing_since;
        stream_send(round->exchange.stream, &last);
        stream_finish(round->exchange.stream, STATUS_OK, "");
    }
}

static enum status take_refusal(void *context, const void *message, struct error *err)
{
    (void)err;
    struct round *round = context;
    const FileRefusal *refusal = message;
    struct change *change = string_map_get(&round->by_name, refusal->name);
    sender_give_up(&round->sender, refusal->name);
    if (change)
        fail(round, change, refusal->why);
    for (size_t i = round->count; i-- > 0 && !round->changes[i]->file->local.mode;)
        round->changes[i]->is_sent = false;
    return STATUS_OK;
}

static enum status send_changes(struct round *round, struct error *err)
{
    FileBatch first = FILE_BATCH__INIT;
    first.origin = (FileOrigin *)round->writeback->origin;
    exchange_start(&round->exchange, round->writeback->client, "ReturnFiles", NULL);
    stream_send(round->exchange.stream,
                &first); /* the files wait until this has left, so none is read in vain */
    return exchange_wait(&round->exchange, LOOP_FOR_EVER, err);
}

static void record_sent(struct writeback *writeback, const struct change *change)
{
    struct indexed_file *file = change->file;
    if (change->state == FILE_UNFINISHED) {
        file->stored_partial = change->version;
        if (writeback->is_final && file->was_written)
            strings_add(&writeback->cut_off, string_copy(change->name));
    } else {
        index_mark_stored(writeback->index, change->name, change->version);
    }
    if (change->state != FILE_FINISHED)
        file->next_partial = clock_milliseconds() + change->version.bytes / OPEN_BYTES_PER_MS;
}

enum status writeback_run(struct writeback *writeback, struct error *err)
{
    struct round round = {writeback,
                          {take_refusal, pump, .context = &round},
                          .sender = {.next = open_next, .confirm = confirm, .context = &round}};
    if (!writeback->is_final)
        round.scanned_at = open_files_scan(writeback->open_files);
    open_files_note_changes(writeback->open_files, writeback->index);
    choose_changes(&round);

    enum status status = round.count > 0 ? send_changes(&round, err) : STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < round.count; i++) {
        struct change *change = round.changes[i];
        const struct file_version *sent = &change->version;
        if (change->is_sent &&
            (!sent->mode || S_ISDIR(sent->mode) ||
             !may_name_missing_file((uint64_t)sent->bytes, sent->modified, round.missing_since)))
            record_sent(writeback, change);
        else
            change->file->due = clock_milliseconds() + SOON_MS;
    }
    if (status == STATUS_OK && writeback->is_final && round.is_incomplete && !writeback->failure.message[0])
        error_format(&writeback->failure, "some changed while they were being sent");

    sender_free(&round.sender);
    string_map_free(&round.by_name, free);
    free(round.changes);
    return status;
}
