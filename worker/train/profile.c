#include "worker/train/profile.h"

#include "base/clock.h"

void profile_resume(struct profile *profile)
{
    profile->last_mark = clock_nanoseconds();
}

void profile_mark(struct profile *profile, enum phase phase)
{
    int64_t now = clock_nanoseconds();
    profile->nanoseconds[phase] += now - profile->last_mark;
    profile->last_mark = now;
}

void profile_publish(const struct profile *profile, size_t rank, int64_t steps, struct actor *actor)
{
    static char *const names[PHASE_COUNT] = {"data", "forward", "backward", "reduce",
                                             "vote", "update",  "gather",   "callbacks"};
    PhaseRecord phases[PHASE_COUNT], *pointers[PHASE_COUNT];
    for (int i = 0; i < PHASE_COUNT; i++) {
        phase_record__init(&phases[i]);
        phases[i].name = names[i];
        phases[i].seconds = (double)profile->nanoseconds[i] / 1e9;
        pointers[i] = &phases[i];
    }

    ProfileRecord report = PROFILE_RECORD__INIT;
    report.rank = (int64_t)rank;
    report.steps = steps;
    report.phases = pointers;
    report.n_phases = PHASE_COUNT;
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_PROFILE;
    record.profile = &report;
    actor_publish(actor, &record);
}
