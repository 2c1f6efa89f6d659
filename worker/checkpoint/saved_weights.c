#include "worker/checkpoint/saved_weights.h"

#include "base/file.h"
#include "base/tree.h"
#include "rpc/job/outputs.h"

#include <stdlib.h>

struct resending {
    struct actor *actor;
    char *folder;
    enum status status;
    struct error *err;
};

static bool resend(void *context, const char *name, const struct stat *info)
{
    struct resending *resending = context;
    if (resending->status != STATUS_OK || !S_ISREG(info->st_mode))
        return true;

    struct mapping file = {0};
    char *path = path_join(resending->folder, name);
    resending->status = file_map(path, &file, resending->err);
    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = (char *)name;
    chunk.data = (ProtobufCBinaryData){file.size, (uint8_t *)file.bytes};
    chunk.last = chunk.is_kept_in_checkpoints = true;
    if (resending->status == STATUS_OK)
        actor_send_file(resending->actor, &chunk);
    file_unmap(&file);
    free(path);
    return true;
}

enum status saved_weights_resend(const struct checkpoint *checkpoint, struct actor *actor, bool *has_any,
                                 struct error *err)
{
    struct resending resending = {actor, path_join(checkpoint->folder, OUTPUT_SAVED_WEIGHTS), .err = err};
    enum status status = tree_walk(resending.folder, "", resend, &resending, err);
    *has_any = path_exists(resending.folder);
    free(resending.folder);
    return status == STATUS_OK ? resending.status : status;
}
