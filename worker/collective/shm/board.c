#include "worker/collective/shm/board.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

enum status board_listen(struct board *board, const struct membership *membership, struct text *address,
                         struct error *err)
{
    board->rank = membership->rank;
    board->world_size = membership->world_size;
    board->spin = event_count_spin_time(membership->node_threads);
    board->segments = memory_new((size_t)board->world_size, sizeof *board->segments);
    pthread_mutex_init(&board->lock, NULL);
    if (board->rank != 0)
        return STATUS_OK;

    struct segment_name name;
    size_t size = sizeof(struct board_memory) + (size_t)board->world_size * sizeof(struct board_seat);
    enum status status = segment_create(size, &board->own, &name, err);
    if (status == STATUS_OK) {
        board->memory = (void *)board->own.bytes;
        text_append(address, &name, sizeof name);
    }
    return status;
}

enum status board_connect(struct board *board, const struct address *addresses, struct error *err)
{
    struct segment_name name;
    if (addresses[0].size != sizeof name)
        return error_set(err, STATUS_FAILED, "rank 0's address is malformed");
    memcpy(&name, addresses[0].bytes, sizeof name);

    pthread_mutex_lock(&board->lock);
    enum status status = board->rank == 0 ? STATUS_OK : segment_open(&name, &board->own, err);
    board->memory = (void *)board->own.bytes;
    bool is_aborted = board->is_aborted;
    pthread_mutex_unlock(&board->lock);

    if (is_aborted)
        board_abort(board);
    return status == STATUS_OK ? board_barrier(board, err) : status;
}

void board_abort(struct board *board)
{
    pthread_mutex_lock(&board->lock);
    board->is_aborted = true;
    if (board->memory) {
        atomic_store(&board->memory->is_broken, true);
        event_count_notify(&board->memory->event_count);
    }
    pthread_mutex_unlock(&board->lock);
}

void board_close(struct board *board)
{
    for (int owner = 0; owner < board->world_size; owner++)
        for (int i = 0; i < BOARD_MOST_SEGMENTS; i++)
            segment_close(&board->segments[owner][i]);
    free(board->segments);
    segment_close(&board->own);
    pthread_mutex_destroy(&board->lock);
}

/* `seen` was read before the condition that turned out false. */
static enum status wait_for_news(struct board *board, unsigned seen, struct error *err)
{
    if (atomic_load(&board->memory->is_broken))
        return error_set(err, STATUS_BROKEN, "the job was stopped");
    event_count_wait(&board->memory->event_count, seen, board->spin);
    return STATUS_OK;
}

enum status board_barrier(struct board *board, struct error *err)
{
    struct board_memory *memory = board->memory;
    uint64_t everyone = ++board->barriers * (uint64_t)board->world_size;
    if (atomic_fetch_add(&memory->arrivals, 1) + 1 == everyone)
        event_count_notify(&memory->event_count);

    enum status status = STATUS_OK;
    while (status == STATUS_OK) {
        unsigned seen = event_count_read(&memory->event_count);
        if (atomic_load(&memory->arrivals) >= everyone)
            break;
        status = wait_for_news(board, seen, err);
    }
    return status;
}

enum status board_await(struct board *board, atomic_int *word, int value, struct error *err)
{
    enum status status = STATUS_OK;
    while (status == STATUS_OK) {
        unsigned seen = event_count_read(&board->memory->event_count);
        if (atomic_load(word) == value)
            break;
        status = wait_for_news(board, seen, err);
    }
    return status;
}

enum status board_allocate(struct board *board, size_t bytes, struct place *out, struct error *err)
{
    int index = board->segment_count;
    if (index == BOARD_MOST_SEGMENTS)
        return error_set(err, STATUS_NO_MEMORY, "more than %d buffers in shared memory", BOARD_MOST_SEGMENTS);

    enum status status = segment_create(bytes, &board->segments[board->rank][index],
                                        &board->memory->seats[board->rank].segments[index], err);
    board->segment_count += status == STATUS_OK;
    *out = (struct place){board->rank, index, 0};
    return status;
}

enum status board_resolve(struct board *board, struct place place, char **out, struct error *err)
{
    struct segment *segment = &board->segments[place.owner][place.segment];
    if (!segment->bytes) {
        enum status status =
            segment_open(&board->memory->seats[place.owner].segments[place.segment], segment, err);
        if (status != STATUS_OK)
            return error_wrap(err, status, "reach rank %d", place.owner);
    }
    *out = segment->bytes + place.offset;
    return STATUS_OK;
}

static bool locate_among(const struct board *board, int owner, const void *buffer, struct place *out)
{
    for (int i = 0; i < BOARD_MOST_SEGMENTS; i++) {
        const struct segment *segment = &board->segments[owner][i];
        uintptr_t offset = (uintptr_t)buffer - (uintptr_t)segment->bytes;
        if (offset < segment->size) {
            *out = (struct place){owner, i, offset};
            return true;
        }
    }
    return false;
}

bool board_locate(const struct board *board, const void *buffer, struct place *out)
{
    return locate_among(board, board->rank, buffer, out) || locate_among(board, 0 /* common */, buffer, out);
}
