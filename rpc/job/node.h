/* A YAML document as a tree that remembers its lines. */
#pragma once

#include <stddef.h>

enum node_kind { NODE_NULL, NODE_SCALAR, NODE_LIST, NODE_MAP };

/* The line of whatever came from --set. */
enum { LINE_COMMAND = -1 };

struct node {
    enum node_kind kind;
    int line;   /* from 1; in a map, that of its key */
    char *name; /* its key, in a map */
    char *text; /* of a scalar */
    struct node **children;
    size_t count;
};

struct node *node_create(enum node_kind kind, int line);
struct node *node_copy(const struct node *node);

/* Accepts NULL. */
void node_destroy(struct node *node);

/* `parent` takes `child`. `name` is copied, and is NULL in a list. */
void node_adopt(struct node *parent, const char *name, struct node *child);

/* The place of a map's key, or of a list's index in decimal. NULL if there is none. */
struct node **node_slot(const struct node *parent, const char *name, size_t length);

/* Follows a dotted key as far as it leads. *rest is what was left of it. */
const struct node *node_descend(const struct node *root, const char *key, const char **rest);

/* The value at a dotted key; NULL if it is absent or null. */
const struct node *node_find(const struct node *root, const char *key);

/* As "a list", for errors. */
const char *node_describe(const struct node *node);
