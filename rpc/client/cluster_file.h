/* cluster.yaml: a scheduler's address, token and certificate, as people copy it to other machines. */
#pragma once

#include "rpc/transport/contact.h"

#define CLUSTER_FILE_NAME "cluster.yaml"

/* With no `path`, the file that TROUPE_CLUSTER names, or NULL. */
const char *cluster_file_choose(const char *path);

/* It chooses so too. No error quotes the file, which holds the token. */
enum status cluster_file_read(const char *path, struct contact *out, struct error *err);

enum status cluster_file_write(const char *path, const struct contact *contact, struct error *err);
