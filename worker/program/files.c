/* The files that a program's callbacks write into the job's results. */
#include "rpc/job/outputs.h"
#include "worker/program/internal.h"

enum status program_send_file(struct program *program, const char *name, struct file_piece piece,
                              enum file_use use, struct error *err)
{
    enum status status = use == FILE_MODEL ? STATUS_OK : output_check_name(name, err);
    if (status != STATUS_OK)
        return status;

    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = (char *)name;
    chunk.data = piece.bytes;
    chunk.offset = piece.offset;
    chunk.is_appended = use == FILE_APPENDED;
    chunk.is_kept_in_checkpoints = use == FILE_WEIGHTS;
    chunk.last = piece.is_last;
    actor_send_file(program->actor, &chunk);
    return piece.is_last && (use == FILE_MODEL || use == FILE_WEIGHTS) ? actor_flush(program->actor, err)
                                                                       : STATUS_OK;
}
