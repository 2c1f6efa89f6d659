/* A checkpoint's manifest.json, which lists its files. docs/checkpoints.md describes it. */
#pragma once

#include "base/error.h"
#include "rpc/proto/checkpoint.pb-c.h"

/* Creates the manifest in `folder`, and syncs it to the disk. */
enum status manifest_write(const char *folder, const CheckpointPart *whole, struct error *err);

/* Sets the step and the files. On success the caller calls message_free on *out. */
enum status manifest_read(const char *folder, CheckpointPart **out, struct error *err);

/* Checks that each file can be read from here, and has its size. */
enum status manifest_check_files(const char *folder, const CheckpointPart *whole, struct error *err);

/* Reads every byte of each file. */
enum status manifest_check_checksums(const char *folder, const CheckpointPart *whole, struct error *err);
