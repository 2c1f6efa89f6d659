#include "worker/node/lodging.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "rpc/files/blobs.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

enum { STINT_BYTES = 64 << 20, FILE_COST_BYTES = 256 << 10 };

/* Copies are dated so, which tells them from what a command has written. */
static const time_t untouched = 1000000000;

static enum status copy_some(struct lodging *lodging, const char *blob, const char *path,
                             const UploadedFile *file, struct error *err)
{
    int from = open(blob, O_RDONLY | O_CLOEXEC),
        to = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, file->is_executable ? 0777 : 0666);
    off_t at = (off_t)lodging->offset;
    size_t wanted = size_min(STINT_BYTES, file->bytes - lodging->offset);
    bool good = from >= 0 && to >= 0 && lseek(to, at, SEEK_SET) >= 0 &&
                (wanted == 0 || sendfile(to, from, &at, wanted) > 0) &&
                futimens(to, (struct timespec[]){{untouched, 0}, {untouched, 0}}) == 0;
    enum status status = good ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "write %s", path);
    lodging->offset = (uint64_t)at;
    if (from >= 0)
        close(from);
    if (to >= 0)
        close(to);
    return status;
}

static enum status add_file(struct lodging *lodging, const char *cache, const UploadedFile *file,
                            bool may_link, struct error *err)
{
    if (!path_is_confined(file->name) || !blob_is_name(file->sha256))
        return error_set(err, STATUS_INVALID, "%s is not a path inside the job's folder",
                         phrase_quoted(file->name).string);

    char *blob = path_join(cache, file->sha256), *path = path_join(lodging->folder, file->name);
    enum status status = path_prepare(path, err);
    bool is_linked = status == STATUS_OK && may_link && link(blob, path) == 0;
    if (status == STATUS_OK && !is_linked)
        status = copy_some(lodging, blob, path, file, err);
    if (status == STATUS_OK && (is_linked || lodging->offset == file->bytes)) {
        lodging->next_file++;
        lodging->offset = 0;
    }
    free(path);
    free(blob);
    return status;
}

enum status lodging_furnish(struct lodging *lodging, const char *cache, const SpawnOrder *order,
                            bool *is_done, struct error *err)
{
    enum status status = folder_create(lodging->folder, err);
    for (uint64_t spent = 0;
         status == STATUS_OK && lodging->next_file < order->n_files && spent < STINT_BYTES;) {
        const UploadedFile *file = order->files[lodging->next_file];
        spent += FILE_COST_BYTES + (order->n_command > 0 ? file->bytes : 0);
        status = add_file(lodging, cache, file, order->n_command == 0 && !file->is_executable, err);
    }
    *is_done = lodging->next_file == order->n_files;
    return status;
}

static bool is_unchanged(const char *path, const char *name)
{
    struct stat info;
    return strcmp(name, "__pycache__") == 0 || lstat(path, &info) != 0 || S_ISLNK(info.st_mode) ||
           (S_ISREG(info.st_mode) && info.st_mtime == untouched);
}

void lodging_list_changes(const struct lodging *lodging, struct chunk_reader *reader, struct text *notes)
{
    struct strings names = {0};
    folder_list(lodging->folder, is_unchanged, BLOBS_MOST_FILES + 1, &names);
    uint64_t bytes = 0;
    size_t count = 0;
    for (; count < names.count && count < BLOBS_MOST_FILES; count++) {
        char *path = path_join(lodging->folder, names.items[count]);
        bytes += file_size(path);
        free(path);
        if (bytes > BLOBS_MOST_BYTES)
            break;
        chunk_reader_add(reader, lodging->folder, names.items[count]);
    }

    if (count < names.count)
        text_printf(
            notes, "[troupe: a node sends back %d files and %s at most, so %s and later ones are left out]\n",
            BLOBS_MOST_FILES, phrase_bytes(BLOBS_MOST_BYTES).string, names.items[count]);
    reader->skips_missing = true;
    strings_free(&names);
}
