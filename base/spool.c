#include "base/spool.h"

#include "base/memory.h"

#include <stdlib.h>
#include <sys/mman.h>

enum status spool_open(struct spool *spool, struct error *err)
{
    int fd;
    if (file_create_unnamed(path_temporary(), &fd, err) != STATUS_OK) {
        error_advise(err, "TMPDIR names the folder");
        return STATUS_FAILED;
    }
    spool->file = memory_require(fdopen(fd, "w+"));

    enum { BUFFER_BYTES = 256 << 10 };
    spool->buffer = memory_resize(NULL, BUFFER_BYTES);
    setvbuf(spool->file, spool->buffer, _IOFBF, BUFFER_BYTES);
    return STATUS_OK;
}

void spool_write(struct spool *spool, const void *bytes, size_t size)
{
    fwrite_unlocked(bytes, 1, size, spool->file);
}

enum status spool_finish(struct spool *spool, struct mapping *out, struct error *err)
{
    long size = fflush(spool->file) == 0 && !ferror(spool->file) ? ftell(spool->file) : -1;
    void *pages = size > 0 ? mmap(NULL, (size_t)size, PROT_READ, MAP_SHARED, fileno(spool->file), 0) : NULL;
    bool good = size >= 0 && pages != MAP_FAILED;

    *out = good ? (struct mapping){pages, (size_t)size} : (struct mapping){0};
    enum status status =
        good ? STATUS_OK
             : error_set_errno(err, STATUS_FAILED, "write a file in %s (TMPDIR)", path_temporary());
    spool_discard(spool);
    return status;
}

void spool_discard(struct spool *spool)
{
    fclose(spool->file);
    free(spool->buffer);
    *spool = (struct spool){0};
}
