#include "scheduler/state/link.h"

void link_cut(struct link **link, enum status status, const char *why)
{
    if (*link) {
        (*link)->state = LINK_CUT;
        stream_finish((*link)->stream, status, why);
        stream_resume((*link)->stream);
    }
    *link = NULL;
}
