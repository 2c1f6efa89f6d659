#include "rpc/client/client.h"
#include "rpc/files/chunks.h"

#include <unistd.h>

static enum status store_chunk(void *destination, const void *chunk, struct error *err)
{
    return chunk_write(destination, (uint64_t)getpid(), chunk, NULL, err);
}

enum status client_download(struct client *client, uint32_t job, const char *folder, const char *destination,
                            struct error *err)
{
    FetchRequest request = FETCH_REQUEST__INIT;
    request.job = job;
    request.folder = (char *)folder;
    struct exchange exchange = {.take = store_chunk, .context = (char *)destination};
    exchange_start(&exchange, client, "Fetch", &request);
    return exchange_wait(&exchange, LOOP_FOR_EVER, err);
}
