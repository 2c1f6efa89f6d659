/* A job's default name. */
#include "base/memory.h"
#include "base/string_list.h"
#include "rpc/job/keys.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

/* Programs whose own names say nothing of what they run. */
#define LAUNCHERS \
    "@(python*([0-9.t])|pypy*([0-9.])|?(ba|da|k|z)sh|torchrun|accelerate|deepspeed|mpirun|mpiexec|uv|uvx|" \
    "poetry|pixi|pipenv|conda|?(micro)mamba|env|nice|time|timeout|stdbuf|numactl|taskset|Rscript|julia|node|perl|ruby)"
#define SCRIPTS "[!-]*.@(py|pyz|sh|bash|R|r|jl|js|pl|rb)"

/* In characters that any format can hold. NULL if it begins with none of them. */
static char *plain_start(const char *word)
{
    size_t length = strspn(word, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-");
    return length > 0 && strcmp(word, "-") != 0 ? string_format("%.*s", length < 64 ? (int)length : 64, word)
                                                : NULL;
}

char *name_of_file(const char *path)
{
    char *name = plain_start(basename(path));
    return name ? name : string_copy("job");
}

/* A shell's line is searched too. The caller frees the words. */
static struct strings split_words(char *const *command)
{
    static const char separators[] = " \t\n;&|()'\"";
    struct strings words = {0};
    bool is_shell = fnmatch("*sh", command[0], 0) == 0;
    for (size_t i = 1; command[i]; i++) {
        bool is_line = fnmatch("-*([a-z])c", command[i - 1], FNM_EXTMATCH) == 0;
        if (is_line && !is_shell)
            break; /* the code is given in place, and the rest are its arguments */
        for (const char *at = command[i]; *at; at += is_line ? strspn(at, separators) : 0) {
            size_t length = strcspn(at, is_line ? separators : "");
            strings_add(&words, string_format("%.*s", (int)length, at));
            at += length;
        }
    }
    return words;
}

static bool is_launching_module(const char *name)
{
    return strncmp(name, "torch.distributed.", strlen("torch.distributed.")) == 0 ||
           strncmp(name, "accelerate.", strlen("accelerate.")) == 0;
}

char *name_of_command(char *const *command)
{
    bool is_launched = fnmatch(LAUNCHERS, basename(command[0]), FNM_EXTMATCH) == 0;
    struct strings words = is_launched ? split_words(command) : (struct strings){0};
    char *name = NULL;
    for (size_t i = 0; !name && i < words.count; i++) {
        const char *word = words.items[i], *dot = strrchr(word, '.');
        if (i > 0 && strcmp(words.items[i - 1], "-m") == 0 && !is_launching_module(word))
            name = plain_start(dot ? dot + 1 : word);
        else if (fnmatch(SCRIPTS, word, FNM_EXTMATCH) == 0 && !strchr(word, '='))
            name = plain_start(basename(word));
    }
    strings_free(&words);
    return name ? name : name_of_file(command[0]);
}
