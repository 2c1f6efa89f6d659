#include "worker/node/returning.h"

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

    /* A file that stays open is sent whole each time, so the larger it is, the more seldom. */
    OPEN_BYTES_PER_MS = 1000,
    MOST_UNFINISHED_BYTES = 64 << 20, /* but in a final return */

    /* For one that is rewritten often, and so must be caught between two writes. */
    LOOKS_PER_FILE = 8,
    MOST_LOOKS = 32,
    LOOK_PAUSE_US = 11000, /* more than a tick of the clock that dates files */
};

struct change {
    const char *name;
    struct indexed_file *file;
    enum file_state state;
    struct stamp stamp; /* of what was sent */
    bool is_sent, is_copy;
};

struct round {
    struct returning *returning;
    struct exchange exchange;
    struct file_sender sender;
    struct string_map by_name;
    struct change **changes; /* by their turns */
    size_t count, next;
    struct change *current;
    int64_t looked_at;
    int looks;
    bool is_incomplete;    /* something that is finished, or may be, does not go */
    int64_t missing_since; /* when the first of those was finished, if a small file may name it; or 0 */
    bool lacks_successor;  /* a new file was cut off, so what it was to replace is not removed */
};

static bool is_due(const struct indexed_file *file, int64_t now)
{
    return file->due <= now && file->next_try <= now;
}

bool returning_is_due(const struct folder_index *index)
{
    struct map_item **items = string_map_items(&index->pending), **item = items;
    for (int64_t now = clock_milliseconds(); *item && !is_due((*item)->value, now);)
        item++;
    bool is_any = *item != NULL;
    free(items);
    return is_any;
}

int64_t returning_horizon(const struct folder_index *index, int64_t began)
{
    struct map_item **items = string_map_items(&index->pending);
    for (struct map_item **item = items; *item; item++) {
        const struct stamp *seen = &((const struct indexed_file *)(*item)->value)->seen;
        began = seen->mode && seen->changed < began ? seen->changed : began;
    }
    free(items);
    return began;
}

static void fail(struct round *round, struct change *change, const char *why)
{
    if (!round->returning->failure.message[0])
        error_format(&round->returning->failure, "%s", why);
    change->is_sent = false;
    change->file->next_try = clock_milliseconds() + RETRY_MS;
    round->is_incomplete = true;
}

static void note_missing(struct round *round, const struct indexed_file *file)
{
    round->is_incomplete = true;
    if (!round->returning->is_final && (!round->missing_since || file->seen.changed < round->missing_since))
        round->missing_since = file->seen.changed;
}

static enum file_state judge(const struct round *round, const char *name, struct indexed_file *file,
                             const struct stamp *now)
{
    const struct returning *returning = round->returning;
    return open_files_judge(returning->open_files, name, file, now, returning->is_final);
}

/* Choosing */

/* Of a regular file, and says when to ask again if not. One that was opened lately may close while we look.
 */
static bool is_worth_sending(struct round *round, struct indexed_file *file, enum file_state state,
                             int64_t now)
{
    bool is_stale = stamps_are_equal(&file->seen, &file->partial);
    if (state == FILE_FINISHED || round->returning->is_final)
        return true;

    if (state == FILE_IN_DOUBT && !file->whole.mode)
        note_missing(round, file);
    file->due = now + (state == FILE_UNFINISHED ? LATER_MS : SOON_MS);
    if (state == FILE_IN_DOUBT || state == FILE_OPENED)
        return state == FILE_OPENED && file->is_restless;
    file->due = is_stale || file->next_partial <= now ? file->due : file->next_partial;
    return !is_stale && file->next_partial <= now &&
           (state == FILE_APPENDED || file->seen.bytes <= MOST_UNFINISHED_BYTES);
}

/* With the folders that it lies in, for their modes and dates. */
static void add_change(struct round *round, const char *name, struct indexed_file *file)
{
    char *path = string_copy(name);
    for (char *slash; file && !string_map_get(&round->by_name, path);) {
        struct map_item *slot = string_map_put(&round->by_name, path);
        struct change *change = slot->value = memory_new(1, sizeof *change);
        *change = (struct change){slot->key, .file = file};
        if (!file->seen.mode || !(slash = strrchr(path, '/')))
            break;
        *slash = '\0';
        file = string_map_get(&round->returning->index->files, path);
    }
    free(path);
}

/* Small files go early, before they can name large ones that we have not listed. A folder comes before what
 * is in it, and is removed after that. */
enum turn { TURN_SMALL, TURN_LARGE, TURN_REMOVED };

static enum turn turn_of(const struct stamp *seen)
{
    return !seen->mode                                             ? TURN_REMOVED
           : S_ISREG(seen->mode) && seen->bytes > SMALL_FILE_BYTES ? TURN_LARGE
                                                                   : TURN_SMALL;
}

static void put_in_order(struct round *round)
{
    struct map_item **items = string_map_items(&round->by_name);
    for (enum turn turn = TURN_SMALL; turn <= TURN_REMOVED; turn++) {
        for (size_t i = 0, count = round->by_name.count; i < count; i++) {
            struct change *change = items[turn == TURN_REMOVED ? count - 1 - i : i]->value;
            if (turn_of(&change->file->seen) == turn)
                *APPEND(round->changes, round->count) = change;
        }
    }
    free(items);
}

static void choose(struct round *round)
{
    const struct returning *returning = round->returning;
    struct map_item **items = string_map_items(&returning->index->pending);
    int64_t now = clock_milliseconds();
    for (struct map_item **item = items; *item; item++) {
        struct indexed_file *file = (*item)->value;
        if (!returning->is_final && (file->next_try > now || (!file->seen.mode && file->due > now))) {
            round->is_incomplete |= file->seen.mode != 0;
            continue;
        }

        enum file_state state =
            S_ISREG(file->seen.mode) ? judge(round, (*item)->key, file, &file->seen) : FILE_FINISHED;
        if (is_worth_sending(round, file, state, now))
            add_change(round, (*item)->key, file);
        file->is_restless |= state == FILE_OPENED && file->whole.mode;
        round->lacks_successor |= returning->is_final && returning->open_files->has_ended_early &&
                                  state == FILE_UNFINISHED && !file->whole.mode;
    }
    free(items);
    put_in_order(round);
}

/* Sending */

static bool is_unchanged(int fd, const struct stamp *stamp)
{
    struct stat info; /* whose change time moves when a newer file takes the name */
    return fstat(fd, &info) == 0 && info.st_size == stamp->bytes &&
           timespec_nanoseconds(info.st_mtim) == stamp->modified;
}

/* The disk is quicker than the network, so a copy can be had between two writes when a transfer cannot.
 * Without room for one, the file itself is sent. Returns false if it changed meanwhile. */
static bool take_copy(const struct round *round, struct change *change, struct outgoing_file *out)
{
    int copy = open(round->returning->scratch, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    change->is_copy = copy >= 0 && disk_spare_bytes(round->returning->scratch) / 2 > out->entry->bytes &&
                      file_copy(out->fd, copy, "", &(struct error){0}) == STATUS_OK;
    bool is_good = is_unchanged(out->fd, &change->stamp);
    if (copy >= 0)
        close(change->is_copy ? out->fd : copy);
    out->fd = change->is_copy ? copy : out->fd;
    return is_good;
}

/* A small file that is newer than our list may name one that is not in it. It waits, but only once. */
static bool is_ahead(const struct change *change)
{
    const struct indexed_file *file = change->file;
    return turn_of(&file->seen) == TURN_SMALL && !file->is_restless &&
           !stamps_are_equal(&change->stamp, &file->seen);
}

/* Whether the file that has been opened can go. What changed after our latest look may be open unseen. */
static bool is_ready(struct round *round, struct change *change, struct outgoing_file *out)
{
    enum { CLOCK_SKEW_NS = 1000000000 }; /* a file server's date is no clue */
    struct stat info;
    if (fstat(out->fd, &info) != 0)
        return false;
    change->stamp = stamp_of(&info);
    change->state = judge(round, change->name, change->file, &change->stamp);
    out->entry->is_unfinished = change->state == FILE_UNFINISHED;
    if (round->returning->is_final || change->state == FILE_APPENDED || change->state == FILE_UNFINISHED)
        return true;

    if (is_ahead(change))
        return false;

    bool is_settled = change->stamp.changed < round->looked_at ||
                      change->stamp.changed > clock_unix_microseconds() * 1000 + CLOCK_SKEW_NS;
    bool needs_copy = change->file->is_restless && out->entry->bytes > STREAM_CHUNK_BYTES;
    return change->state == FILE_FINISHED && is_settled && out->entry->modified == change->stamp.modified &&
           (!needs_copy || take_copy(round, change, out));
}

static void open_regular(struct round *round, struct change *change, const char *path,
                         struct outgoing_file *out)
{
    for (int looks = 0;; looks++) {
        struct error err;
        if (outgoing_open(out, change->name, path, &err) != STATUS_OK)
            fail(round, change, err.message);
        if (!out->entry || is_ready(round, change, out))
            return;

        outgoing_close(out);
        if (is_ahead(change)) {
            change->file->is_restless = true;
            return;
        }
        if (looks == LOOKS_PER_FILE || round->looks++ >= MOST_LOOKS)
            return;
        usleep(LOOK_PAUSE_US);
        round->looked_at = open_files_look(round->returning->open_files);
    }
}

static void open_change(struct round *round, struct change *change, struct outgoing_file *out)
{
    struct stat info;
    mode_t mode = change->file->seen.mode;
    char *path = path_join(round->returning->index->root, change->name);
    if (S_ISREG(mode)) {
        open_regular(round, change, path, out);
    } else if (mode && lstat(path, &info) == 0 && (info.st_mode & S_IFMT) == (mode & S_IFMT)) {
        change->stamp = stamp_of(&info);
        out->entry = entry_describe(change->name, path, &info);
    } else if (!mode && !round->is_incomplete && !round->lacks_successor) {
        out->entry = message_create(&file_entry__descriptor);
        out->entry->name = string_copy(change->name);
        out->entry->kind = FILE_KIND__REMOVED;
    }
    change->is_sent = out->entry != NULL;
    bool is_missing = mode && !change->is_sent && change->state != FILE_OPENED;
    round->is_incomplete |= is_missing;
    if (is_missing && turn_of(&change->file->seen) == TURN_LARGE &&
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
    bool has_changed = !change->is_copy && !is_unchanged(fd, &change->stamp);
    if (failure && !has_changed) {
        struct error err;
        error_format(&err, "read %s: %s", change->name, failure);
        fail(round, change, err.message);
    } else if (failure || (must_be_whole && has_changed)) {
        change->is_sent = false;
        change->file->is_restless = true;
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
    for (size_t i = round->count; i-- > 0 && !round->changes[i]->file->seen.mode;)
        round->changes[i]->is_sent = false;
    return STATUS_OK;
}

static enum status send_changes(struct round *round, struct error *err)
{
    FileBatch first = FILE_BATCH__INIT;
    first.origin = (FileOrigin *)round->returning->origin;
    exchange_start(&round->exchange, round->returning->client, "ReturnFiles", NULL);
    stream_send(round->exchange.stream,
                &first); /* the rest waits until that has left, and so may be spared */
    return exchange_wait(&round->exchange, LOOP_FOR_EVER, err);
}

static void settle(struct returning *returning, const struct change *change)
{
    struct indexed_file *file = change->file;
    if (change->state == FILE_UNFINISHED) {
        file->partial = change->stamp;
        if (returning->is_final && file->was_written)
            strings_add(&returning->cut_off, string_copy(change->name));
    } else {
        index_settle(returning->index, change->name, change->stamp);
    }
    if (change->state != FILE_FINISHED)
        file->next_partial = clock_milliseconds() + change->stamp.bytes / OPEN_BYTES_PER_MS;
}

enum status returning_run(struct returning *returning, struct error *err)
{
    struct round round = {returning,
                          {take_refusal, pump, .context = &round},
                          .sender = {.next = open_next, .confirm = confirm, .context = &round}};
    if (!returning->is_final)
        round.looked_at = open_files_look(returning->open_files);
    open_files_note_changes(returning->open_files, returning->index);
    choose(&round);

    enum status status = round.count > 0 ? send_changes(&round, err) : STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < round.count; i++) {
        struct change *change = round.changes[i];
        const struct stamp *sent = &change->stamp;
        if (change->is_sent &&
            (!sent->mode || S_ISDIR(sent->mode) ||
             !may_name_missing_file((uint64_t)sent->bytes, sent->modified, round.missing_since)))
            settle(returning, change);
        else
            change->file->due = clock_milliseconds() + SOON_MS;
    }
    if (status == STATUS_OK && returning->is_final && round.is_incomplete && !returning->failure.message[0])
        error_format(&returning->failure, "some changed while they were being sent");

    sender_free(&round.sender);
    string_map_free(&round.by_name, free);
    free(round.changes);
    return status;
}
