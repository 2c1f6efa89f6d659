#include "worker/data/format/npz.h"

#include "base/memory.h"
#include "base/spelling.h"
#include "worker/data/format/magic.h"

#include <stdlib.h>
#include <string.h>
#include <zip.h>

#define SUFFIX ".npy"

bool npz_detect(struct mapping file)
{
    return mapping_begins_with(file, "PK\3\4", 4);
}

static void list_arrays(zip_t *archive, struct strings *out)
{
    for (zip_int64_t i = 0; i < zip_get_num_entries(archive, 0); i++) {
        const char *name = zip_get_name(archive, (zip_uint64_t)i, 0), *dot = name ? strrchr(name, '.') : NULL;
        if (dot && strcmp(dot, SUFFIX) == 0)
            strings_add(out, string_format("%.*s", (int)(dot - name), name));
    }
}

/* NULL if no array fits the choice. */
static const char *choose(const struct strings *arrays, struct npz_choice choice)
{
    const char *wanted = *choice.name ? choice.name : choice.role;
    if (strings_have(arrays, wanted))
        return wanted;
    for (size_t i = 0; !*choice.name && i < arrays->count; i++)
        if (strcasecmp(arrays->items[i], wanted) == 0 || (arrays->count == 1 && !choice.is_shared))
            return arrays->items[i];
    return NULL;
}

static enum status refuse_choice(const struct strings *arrays, struct npz_choice choice, struct error *err)
{
    struct spelling spelling = {.typed = *choice.name ? choice.name : choice.role};
    for (size_t i = 0; i < arrays->count && i < 50; i++)
        spelling_offer(&spelling, arrays->items[i]);
    error_format(err, "has no array %s; set %s.%s_array to the one that is meant",
                 format_quoted(spelling.typed).string, choice.source_key, choice.role);
    spelling_advise(&spelling, "it has", err);
    return STATUS_INVALID;
}

/* Reading past the end makes libzip verify the checksum. */
static enum status read_member(zip_t *archive, const char *name, struct mapping *out, struct error *err)
{
    zip_stat_t info;
    zip_file_t *member = zip_stat(archive, name, 0, &info) == 0 ? zip_fopen(archive, name, 0) : NULL;
    if (!member)
        return error_set(err, STATUS_INVALID, "%s: %s", name, zip_strerror(archive));

    void *pages = NULL;
    enum status status = contents_check_unpacked_size(info.size, err);
    if (status == STATUS_OK)
        status = pages_map(info.size, &pages, err);
    if (status == STATUS_OK && (zip_fread(member, pages, info.size) != (zip_int64_t)info.size ||
                                zip_fread(member, &(char){0}, 1) != 0))
        status = error_set(err, STATUS_INVALID, "%s in it is truncated or corrupt", name);
    zip_fclose(member);

    *out = (struct mapping){pages, info.size};
    if (status != STATUS_OK)
        file_unmap(out);
    return status;
}

static enum status read_chosen(zip_t *archive, struct mapping file, struct npz_choice choice,
                               struct mapping *out, struct error *err)
{
    struct strings arrays = {0};
    list_arrays(archive, &arrays);
    const char *chosen = choose(&arrays, choice);
    char *name = string_format("%s" SUFFIX, chosen ? chosen : "");
    enum status status = chosen             ? read_member(archive, name, out, err)
                         : arrays.count > 0 ? refuse_choice(&arrays, choice, err)
                                            : magic_refuse(file, err);
    free(name);
    strings_free(&arrays);
    return status;
}

enum status npz_extract(struct contents *file, struct npz_choice choice, struct error *err)
{
    if (!npz_detect(file->view))
        return *choice.name ? error_set(err, STATUS_INVALID, "is not an NPZ file, so leave %s.%s_array out",
                                        choice.source_key, choice.role)
                            : STATUS_OK;

    zip_source_t *source =
        memory_require(zip_source_buffer_create(file->view.bytes, file->view.size, 0, NULL));
    zip_t *archive = zip_open_from_source(source, ZIP_RDONLY, NULL);
    if (!archive) {
        zip_source_free(source);
        return error_set(err, STATUS_INVALID, "the zip archive is truncated or corrupt");
    }

    struct mapping member = {0};
    enum status status = read_chosen(archive, file->view, choice, &member, err);
    zip_discard(archive);
    if (status == STATUS_OK)
        contents_replace(file, member);
    return status;
}
