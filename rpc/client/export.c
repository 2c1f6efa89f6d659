/* The one symbol of libtroupe.so. */
#include "base/memory.h"
#include "rpc/client/library.h"

#include <stdio.h>
#include <stdlib.h>

troupe_cluster *troupe_connect(const char *file, char *error, size_t size)
{
    struct error err;
    struct client client;
    struct replies nodes = {0};
    JobQuery query = JOB_QUERY__INIT;
    enum status status = client_open(&client, file, &err);
    if (status == STATUS_OK) /* so that a wrong address or token shows here */
        status = client_ask(&client, "Nodes", &query, 0, &nodes, &err);
    replies_free(&nodes);
    if (status == STATUS_OK)
        status = loop_start_background(client.loop, &err);
    if (status != STATUS_OK) {
        snprintf(error, size, "%s", err.message);
        client_close(&client);
        return NULL;
    }

    struct library *library = memory_new(1, sizeof *library);
    library_open(library, client.loop, &client.contact);
    library->client.channel = client.channel;
    loop_unlock(client.loop);
    return &library->handle;
}
