/* Brings files from the scheduler: first a list, and then those of it that are wanted. */
#pragma once

#include "rpc/client/client.h"
#include "rpc/files/receiver.h"

/* The entries are in the order of their names. The caller calls message_free on *out, even after a failure.
 */
enum status client_list(struct client *client, const FileQuery *query, FileList **out, struct error *err);

struct download {
    FileQuery query;      /* without names */
    struct strings names; /* of regular files. Those that are gone by now are skipped. */
    struct file_receiver receiver;

    /* Moves the receiver's whole files away. It is called every so often, and at the end, even after a
     * failure. */
    enum status (*place)(void *context, const struct file_receiver *receiver, struct error *err);
    void *context;
};

/* A `place` whose context is a struct tree. */
enum status download_place_in_tree(void *tree, const struct file_receiver *receiver, struct error *err);

/* Frees the names and the receiver. */
enum status client_download_files(struct client *client, struct download *download, struct error *err);

/* Copies the regular files of a source's folder into `destination`, which is ours alone. */
enum status client_download_folder(struct client *client, const FileQuery *query, const char *destination,
                                   struct error *err);

/* Puts the uploads among those entries of that job into a folder of blobs, unless they are there. */
enum status client_download_uploads(struct client *client, uint32_t job, FileEntry *const *entries,
                                    size_t count, const char *blobs, struct error *err);

/* fetch_code.c. Fills a folder that is new or empty with what the job uploaded. */
enum status client_fetch_code(struct client *client, uint32_t job, const char *folder, struct error *err);

/* fetch.c. Brings a folder up to date with a job's results, and sets *has_ended. */
enum status client_fetch_results(struct client *client, uint32_t job, const char *folder, bool *has_ended,
                                 struct error *err);
