/* YAML text to a tree of nodes, within limits that keep any input quick to refuse. */
#pragma once

#include "rpc/job/diagnostics.h"
#include "rpc/job/node.h"

enum {
    DOCUMENT_MAX_BYTES = 1 << 20,
    DOCUMENT_MAX_DEPTH = 16,
    DOCUMENT_MAX_NODES = 10000, /* with aliases expanded */
};

/* NULL if the text is not one YAML document. A repeated key is an error, but the first is kept and a tree
 * returned. The caller owns it. */
struct node *document_parse(const char *bytes, size_t size, struct diagnostics *diagnostics);

/* Applies "dotted.key=YAML value" to a map, replacing what was there. */
void document_set(struct node *root, const char *setting, struct diagnostics *diagnostics);
