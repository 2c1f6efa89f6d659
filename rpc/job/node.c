#include "rpc/job/node.h"

#include "base/memory.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

struct node *node_create(enum node_kind kind, int line)
{
    struct node *node = memory_new(1, sizeof *node);
    node->kind = kind;
    node->line = line;
    return node;
}

struct node *node_copy(const struct node *node)
{
    struct node *copy = node_create(node->kind, node->line);
    copy->text = node->text ? string_copy(node->text) : NULL;
    for (size_t i = 0; i < node->count; i++)
        node_adopt(copy, node->children[i]->name, node_copy(node->children[i]));
    return copy;
}

void node_destroy(struct node *node)
{
    if (!node)
        return;
    for (size_t i = 0; i < node->count; i++)
        node_destroy(node->children[i]);
    free(node->children);
    free(node->name);
    free(node->text);
    free(node);
}

void node_adopt(struct node *parent, const char *name, struct node *child)
{
    child->name = name ? string_copy(name) : NULL;
    *APPEND(parent->children, parent->count) = child;
}

struct node **node_slot(const struct node *parent, const char *name, size_t length)
{
    if (parent->kind == NODE_LIST && isdigit((unsigned char)name[0])) {
        char *end;
        size_t index = strtoull(name, &end, 10);
        return end == name + length && index < parent->count ? &parent->children[index] : NULL;
    }

    for (size_t i = 0; parent->kind == NODE_MAP && i < parent->count; i++) {
        const char *candidate = parent->children[i]->name;
        if (strncmp(candidate, name, length) == 0 && candidate[length] == '\0')
            return &parent->children[i];
    }
    return NULL;
}

const struct node *node_descend(const struct node *root, const char *key, const char **rest)
{
    while (*key) {
        size_t length = strcspn(key, ".");
        struct node **slot = node_slot(root, key, length);
        if (!slot)
            break;
        root = *slot;
        key += length + (key[length] == '.');
    }
    *rest = key;
    return root;
}

const struct node *node_find(const struct node *root, const char *key)
{
    const char *rest;
    const struct node *node = node_descend(root, key, &rest);
    return *rest || node->kind == NODE_NULL ? NULL : node;
}

const char *node_describe(const struct node *node)
{
    static const char *const descriptions[] = {
        [NODE_NULL] = "nothing",
        [NODE_SCALAR] = "a single value",
        [NODE_LIST] = "a list",
        [NODE_MAP] = "a map",
    };
    return descriptions[node->kind];
}
