/* A cluster's secrets, which the scheduler makes at its first start and keeps in its store. */
#pragma once

#include "rpc/files/blobs.h"
#include "rpc/transport/credentials.h"
#include "scheduler/storage/store.h"

/* Actors have credentials apart from the scheduler's, so that no node can pass for the scheduler. */
struct identity {
    struct contact contact; /* only its token is set */
    struct credentials scheduler, actors;
};

enum status identity_load(struct store *store, struct identity *out, struct error *err);

/* The text's HMAC-SHA256 under the cluster's token. */
struct digest identity_sign(const struct identity *identity, const char *text);
