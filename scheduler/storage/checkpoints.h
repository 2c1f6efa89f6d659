/* Committing checkpoints. Workers write their parts of one into a draft folder. When all have, the draft
 * gets its manifest and its name, and only then are older checkpoints removed.
 *
 * All that is known of a draft is on the disk, and each step can be done twice. So a scheduler that dies at
 * any point carries on when the last worker repeats its report. Any thread, but one at a time for a job. */
#pragma once

#include "scheduler/storage/checkpoint_dir.h"

/* Writes a chunk of any file that a worker sends: a checkpoint's into its draft, and others into the results.
 */
enum status checkpoints_write_chunk(const struct checkpoint_dir *job, uint64_t sender, const FileChunk *chunk,
                                    struct error *err);

/* Notes that a worker's files are whole, and commits the checkpoint if that was its last part. Then it sets
 * *committed, which the caller frees, and prunes older checkpoints other than that of `spared_step`. */
enum status checkpoints_add_part(const struct checkpoint_dir *job, const CheckpointPart *part,
                                 int64_t spared_step, CheckpointPart **committed, struct error *err);

/* Once the checkpoint's event is written. Parts that are sent again are ignored from then on, and this
 * removes the drafts up to it. */
enum status checkpoints_mark_recorded(const struct checkpoint_dir *job, const CheckpointPart *committed,
                                      struct error *err);

/* Once the job has ended: removes its drafts, and gives up its claim. */
void checkpoints_finish(const struct checkpoint_dir *job);
