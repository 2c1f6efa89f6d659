/* `troupe plugin new`. */
#pragma once

#include "base/error.h"

enum { PLUGIN_SAMPLES = 512, PLUGIN_FEATURES = 4, PLUGIN_CLASSES = 3 };

enum status plugin_create_project(const char *folder, struct error *err);

/* Writes x.npy and y.npy there, for a tiny job. */
enum status plugin_write_samples(const char *folder, struct error *err);
